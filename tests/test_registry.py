"""One test body over the whole registry: a part is covered by being registered."""

import json
import random
from functools import partial
from typing import Literal, get_args, get_origin

import pytest
import torch

import zoo
from tests.helpers import sharpen
from zoo import registry
from zoo.checks import host
from zoo.components.roles import description_of
from zoo.errors import ZooError
from zoo.training import LanguageModel, TextData, fit

WITH_MEMORY = ["CrossDecoderBlock", *registry.names(zoo.MemoryAttention)]  # tests/models/test_transformer.py has these
NAMES = [name for name in registry.names() if name not in WITH_MEMORY]
VALUES = {
    "window": [None, 3],
    "n_kv_heads": [None, 1, 2],
    "head_dim": [None, 6],
    "dropout": [0.0, 0.1],
    "softcap": [None, 2.0],
    "reuse": [False],  # the first layer has no keys to reuse
    "q_rank": [None, 6],
    "embedding_scale": [1.0, 2.0],
    "logit_cap": [None, 5.0],
    "head_norm": [None, zoo.RMSNorm, zoo.ZeroCenteredRMSNorm],
}


def some_options(cls, draw):
    """Random values for a part's switches, choices and slots, and for the options in VALUES."""
    chosen = {}
    for name, option in registry.options(cls).items():
        kind = option.annotation
        if name in VALUES or kind is bool or get_origin(kind) is Literal:
            chosen[name] = draw.choice(VALUES.get(name) or get_args(kind) or (True, False))
        elif option.default in registry.PARTS.values():
            others = registry.names(registry.role_of(option.default))
            chosen[name] = some_part(draw.choice([one for one in others if one in NAMES]), draw)
    return chosen


def some_part(name, draw):
    return partial(registry.PARTS[name], **some_options(registry.PARTS[name], draw))


def some_model(name, seed):
    """A model that holds the part, with random options and random neighbours. Options that clash are drawn again."""
    draw = random.Random(f"{name}{seed}")
    for _ in range(50):
        needed = host(some_part(name, draw))
        sizes = {"vocab_size": 257, "d_model": 16, "context_length": 16}
        try:
            return needed.func(**some_options(needed.func, draw) | needed.keywords | sizes)
        except ZooError as error:
            refusal = error
    raise refusal


def covering(seed):
    """Names whose models hold every part between them. The slow tests run on these, and so still reach each part."""
    chosen, held = [], set()
    for name in sorted(NAMES, key=lambda name: not issubclass(registry.PARTS[name], zoo.Attention | zoo.Block)):
        if name not in held:
            chosen.append((name, seed))
            held |= {type(module).__name__ for module in some_model(name, seed).modules()}
    return chosen


@pytest.mark.parametrize("name", registry.names())
def test_passes_every_check(name):
    zoo.check(name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), covering(1) + covering(2))
def test_passes_every_check_among_other_parts(name, seed):
    zoo.check(some_model(name, seed))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_cached_equals_uncached(name, seed):
    net, tokens, cache = sharpen(some_model(name, seed)), torch.randint(257, (2, 12)), zoo.KVCache(12)
    chunks = [net(chunk, cache=cache) for chunk in tokens.split([5, 1, 4, 2], 1)]
    torch.testing.assert_close(torch.cat(chunks, 1), net(tokens), rtol=1e-4, atol=1e-4)

    prompts = [tokens[0, :2].tolist(), tokens[1].tolist()]
    for prompt, new in zip(prompts, zoo.generate(net, prompts, 8, temperature=0.0), strict=True):
        for _ in range(8):
            prompt = [*prompt, net(torch.tensor([prompt[-16:]]))[0, -1].argmax().item()]
        assert new == prompt[-8:]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_packed_documents_equal_documents_alone(name, seed):
    net, tokens = sharpen(some_model(name, seed)), torch.randint(257, (1, 10))
    packed = net(tokens, documents=torch.tensor([[0, 0, 0, 1, 2, 2, 2, 2, 2, 2]]))
    alone = torch.cat([net(part) for part in tokens.split([3, 1, 6], 1)], 1)
    torch.testing.assert_close(packed, alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_going_on_after_right_padding_changes_nothing(name, seed):
    net, tokens, cache = sharpen(some_model(name, seed)), torch.randint(257, (1, 9)), zoo.KVCache(9)
    real = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1, 1]]).bool()
    net(tokens[:, :5], attention_mask=real[:, :5], cache=cache)
    torch.testing.assert_close(net(tokens[:, 5:], cache=cache), net(tokens[real][None])[:, 3:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "seed"), covering(0))
@pytest.mark.slow
def test_compiles_whole_and_exports(name, seed):
    net, tokens = sharpen(some_model(name, seed)), torch.randint(257, (2, 9))
    torch.compiler.reset()
    for traced in (torch.compile(net, fullgraph=True, backend="eager"), torch.export.export(net, (tokens,)).module()):
        torch.testing.assert_close(traced(tokens), net(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), covering(3))
def test_trains_saves_and_loads(name, seed, corpus):
    net, data = some_model(name, seed), TextData(corpus)
    tokens = torch.tensor([data.tokenizer.encode("the cat sat on a")])
    before = net.eval()(tokens[:, :-1], targets=tokens[:, 1:])
    loaded, _ = zoo.load(fit(LanguageModel(net, lr=0.02, warmup_steps=0), data, max_steps=8, accelerator="cpu"))
    assert torch.equal(loaded(tokens), net.eval()(tokens))
    assert loaded(tokens[:, :-1], targets=tokens[:, 1:]) < before - 0.2


@pytest.mark.parametrize("name", NAMES)
def test_the_description_is_plain_data_and_complete(name):
    description = description_of(some_model(name, 0))
    assert json.loads(json.dumps(description)) == description == description_of(registry.resolve(description)())
    assert registry.PARTS[name].__doc__ and name in zoo.__all__


def test_refusals():
    with pytest.raises(ValueError, match="MLP is already registered"):
        zoo.register(type("MLP", (zoo.FeedForward,), {}))
    with pytest.raises(ValueError, match=r"must subclass one of .*zoo\.FeedForward"):
        zoo.register(torch.nn.Linear)
    with pytest.raises(ValueError, match=r"functools\.partial"):
        description_of(zoo.GPT(8, norm=lambda d_model: zoo.RMSNorm(d_model)))
    with pytest.raises(ValueError, match="Did you mean bias"):
        registry.resolve({"class_path": "MLP", "init_args": {"bais": True}})


def test_parts_that_would_silently_do_something_else_are_refused():
    with pytest.raises(ValueError, match="would get d_ff as its mult"):
        zoo.register(type("Narrow", (zoo.FeedForward,), {"__init__": lambda self, d_model, mult=4: None}))
    with pytest.raises(ValueError, match="implement embed"):
        type("Idle", (zoo.Positions,), {"forward": lambda self, x: x})
    with pytest.raises(ValueError, match="not an instance"):
        zoo.TransformerDecoderBlock(8, 2, 8, norm=zoo.RMSNorm(8))
    with pytest.raises(ValueError, match="name or class"):
        zoo.check(torch.nn.LayerNorm)


def test_a_slot_takes_a_name():
    by_name = zoo.GPT(8, 8, norm="RMSNorm", block=partial(zoo.TransformerDecoderBlock, mlp="SwiGLU"))
    by_class = zoo.GPT(8, 8, norm=zoo.RMSNorm, block=partial(zoo.TransformerDecoderBlock, mlp=zoo.SwiGLU))
    assert repr(by_name) == repr(by_class) and description_of(by_name) == description_of(by_class)
