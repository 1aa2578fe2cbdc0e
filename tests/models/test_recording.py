"""`zoo.record` shows what the model really computed, and changes none of it."""

from functools import partial

import pytest
import torch
from torch import nn

import zoo
from tests.helpers import ROOT, sharpen
from tests.io.cases import all_cases, tiny_config
from tests.io.oracle import save_random
from zoo import registry
from zoo.components import attend as core
from zoo.errors import ZooError
from zoo.plugins import load_plugins

EXAMPLES = ["ForgettingAttention", "IndexedAttention", "BlockAttention", "StridedAttention", "ReusingAttention"]
BUILT_IN = [name for name in registry.names(zoo.Attention) if name.endswith("Attention") and "Delta" not in name]


def gpt(*attentions, **options):
    blocks = [partial(zoo.TransformerDecoderBlock, attn=attn) for attn in attentions or ["MultiHeadAttention"]]
    return sharpen(zoo.GPT(64, 32, 4, 2, 64, blocks=blocks, **{"positions": zoo.RotaryPositions} | options))


def recorded(net, *args, **kwargs):
    with zoo.record(net) as seen:
        net(*args, **kwargs)
    return seen


class Registers(zoo.Attention):
    """Has two leading keys, and a window."""

    def __init__(self, d_model, n_heads, *, window=5):
        super().__init__()
        self.window, self.qkv = window, nn.Linear(d_model, 3 * d_model)
        self.leading = nn.Parameter(torch.randn(2, 1, 4, 2, 8))

    def forward(self, x, context):
        q, *own = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        k, v = (torch.cat([a.expand(len(x), -1, -1, -1), b], 2) for a, b in zip(self.leading, own, strict=True))
        return zoo.attend(q, k, v, context, window=self.window).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("name", all_cases())
@torch.no_grad()
def test_a_family_has_the_weights_and_the_stream_of_transformers(name, number):
    theirs = save_random(tiny_config(name, number))
    net, _ = zoo.load("source")
    tokens = torch.randint(256, (2, 24))
    wanted = theirs(tokens, use_cache=False, output_attentions=True, output_hidden_states=True)
    seen = recorded(net, tokens)
    weights = [layer for layer in seen.attention if layer is not None]
    assert bool(weights) == (name != "mamba2")
    theirs_weights = [layer for layer in getattr(wanted, "attentions", None) or () if layer is not None]
    torch.testing.assert_close(weights, theirs_weights, rtol=0, atol=1e-4)
    streams = [*seen.stream[:-1], net.norm(seen.stream[-1])]  # their last one is normalised
    torch.testing.assert_close(streams, wanted.hidden_states[1:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("layout", ["plain", "documents", "padding", "prefix", "encoder"])
@pytest.mark.parametrize("name", [*BUILT_IN, *EXAMPLES, Registers])
def test_the_weights_times_the_values_are_what_attend_returned(name, layout, monkeypatch):
    load_plugins([str(ROOT / "examples/attentions.py")])
    net = gpt("SharingAttention", name)
    calls = []

    def spy(kernel, q, k, v, *others):
        calls.append((v, kernel(q, k, v, *others)))
        return calls[-1][1]

    for kernel in ("attention", "full_attention"):
        monkeypatch.setattr(core, kernel, partial(spy, getattr(core, kernel)))
    tokens, places = torch.randint(64, (2, 30)), torch.arange(30).expand(2, -1)
    masks = {
        "plain": {},
        "documents": {"documents": places // torch.tensor([[7], [19]])},
        "padding": {"attention_mask": places >= torch.tensor([[0], [6]])},
        "prefix": {"prefix": 9},
        "encoder": {"causal": False},
    }[layout]
    if name == "ForgettingAttention" and layout in ("prefix", "encoder"):
        with pytest.raises(ZooError, match="left to right"):
            recorded(net, tokens, **masks)
        return
    for weights, (v, mixed) in zip(recorded(net, tokens, **masks).attention, calls, strict=True):
        torch.testing.assert_close(weights @ v.repeat_interleave(4 // v.size(1), 1), mixed, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("attn", ["MultiHeadAttention", partial(zoo.SinkAttention, window=6), Registers])
@torch.no_grad()
def test_with_a_cache_the_weights_are_rows_of_the_whole(attn, padding):
    net, tokens, cache = gpt(attn), torch.randint(64, (2, 20)), zoo.KVCache(32)
    real = torch.arange(20) >= torch.tensor([[0], [padding]])
    whole = recorded(net, tokens, attention_mask=real).attention[1]
    n_leading = whole.size(3) - 20
    for start, end in [(0, 4), (4, 5), (5, 12), (12, 13), (13, 20)]:
        mask = real[:, start:end] if padding else None
        part = recorded(net, tokens[:, start:end], attention_mask=mask, cache=cache).attention[1]
        wanted = whole[:, :, start:end, : n_leading + end]
        assert part.shape == wanted.shape
        torch.testing.assert_close(*(x.transpose(1, 2)[real[:, start:end]] for x in (part, wanted)))


def test_cross_attention_has_the_weights_of_torch():
    block, x, memory = sharpen(zoo.CrossDecoderBlock(32, 4, 64)), torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    real, read = torch.arange(7) < torch.tensor([[7], [3]]), []
    block.cross_attn.register_forward_pre_hook(lambda _, args: read.append(args[0]))
    seen = recorded(block, x, memory=memory, memory_mask=real)
    theirs = nn.MultiheadAttention(32, 4, batch_first=True)
    theirs.load_state_dict(block.cross_attn.state_dict())
    wanted = theirs(read[0], memory, memory, key_padding_mask=~real, average_attn_weights=False)[1]
    torch.testing.assert_close(seen.cross_attention, [wanted])
    assert seen.attention[0].shape == (2, 4, 5, 5)


def test_it_changes_no_bit_and_counts_a_recomputed_block_once():
    net, tokens = gpt(dropout=0.2, activation_checkpointing=True).train(), torch.randint(64, (2, 9))

    def gradients():
        torch.manual_seed(1)
        return torch.autograd.grad(net(tokens, tokens), list(net.parameters()))

    with zoo.record(net) as seen:
        watched = gradients()
    torch.testing.assert_close(watched, gradients(), rtol=0, atol=0)
    assert len(seen.stream) == 2 and not net._forward_pre_hooks


def test_it_holds_the_latest_call_of_its_own_model_with_every_loop():
    block = partial(zoo.TransformerDecoderBlock, attn=zoo.Mamba2, mlp=zoo.MixtureOfExperts)
    net = zoo.LoopedGPT(64, 32, 4, 2, 64, blocks=[zoo.TransformerDecoderBlock, block]).eval()
    with zoo.record(net) as seen:
        net(torch.randint(64, (1, 3)))
        hidden = net(torch.randint(64, (2, 5)), hidden=True)
        gpt()(torch.randint(64, (1, 7)))
    assert net.norm(seen.stream[3]).equal(hidden)
    assert [x is None for x in seen.attention] == [False, True] * 2 == [x is not None for x in seen.experts]
    assert seen.experts[1].shape == (2, 5, 2)


def test_a_layer_may_be_any_module_and_hold_other_blocks():
    class Twice(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.inner = zoo.TransformerDecoderBlock(*sizes)

        def forward(self, x, context):
            return self.inner(self.inner(x, context), context)

    seen = recorded(zoo.GPT(64, 32, 4, 2, 64, block=Twice), torch.randint(64, (1, 3)))
    assert [tuple(weights.shape) for weights in seen.attention] == [(1, 8, 3, 3)] * 2


@pytest.mark.slow
def test_a_compiled_model_is_recorded_and_not_compiled_again():
    net, tokens = gpt(), torch.randint(64, (2, 9))
    wanted = recorded(net, tokens)
    net.compile(backend="eager", fullgraph=True)
    net(tokens)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(recorded(net, tokens).attention, wanted.attention)
        net(tokens)


def test_a_module_with_no_block_is_refused():
    with pytest.raises(ZooError, match="Linear has none"), zoo.record(nn.Linear(2, 2)):
        pass
