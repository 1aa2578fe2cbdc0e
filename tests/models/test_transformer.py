"""The block in other models: encoders, prefixes, a memory, embeddings in, and the wrong uses that are refused."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import zoo
from tests.helpers import sharpen
from zoo import registry
from zoo.errors import ZooError
from zoo.kernels import attention as kernel
from zoo.kernels import tiles
from zoo.kernels.masks import Mask, TokenCoords
from zoo.models.cost import cache_bytes

RECURRENT = ["Mamba2", "GatedDeltaNet", "KimiDeltaAttention", "GatedShortConv"]
ATTENTIONS = {name: registry.PARTS[name] for name in registry.names(zoo.Attention) if name not in RECURRENT}
ATTENTIONS["window"] = partial(zoo.GroupedQueryAttention, window=3, n_kv_heads=1)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def body(attn=zoo.MultiHeadAttention, block=zoo.TransformerDecoderBlock, n_layers=2, **options):
    options = {"positions": zoo.RotaryPositions} | options
    return sharpen(zoo.Transformer(16, 2, n_layers, 700, block=partial(block, attn=attn), **options))


def lengths_mask(lengths, total):
    return torch.arange(total) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_the_blocks_equal_torchs_layers_in_outputs_and_gradients(kind):
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    names = {
        "self_attn": "attn",
        "multihead_attn": "cross_attn",
        "linear1": "mlp.0",
        "linear2": "mlp.2",
        "norm1": "ln1",
    }
    x, memory = torch.randn(3, 7, 16, requires_grad=True), torch.randn(3, 5, 16, requires_grad=True)
    is_token, is_memory = lengths_mask([7, 4, 1], 7), lengths_mask([2, 5, 3], 5)
    if kind == "encoder":
        theirs, ours = nn.TransformerEncoderLayer(16, 2, 32, **options), zoo.TransformerDecoderBlock(16, 2, 32)
        names |= {"norm2": "ln2"}
    else:
        theirs, ours = nn.TransformerDecoderLayer(16, 2, 32, **options), zoo.CrossDecoderBlock(16, 2, 32)
        names |= {"norm2": "ln_cross", "norm3": "ln2"}
    weights = {f"{names[key.split('.')[0]]}.{key.split('.', 1)[1]}": w for key, w in sharpen(theirs).named_parameters()}
    ours.load_state_dict(weights)
    if kind == "encoder":
        inputs, wanted = [x], theirs.train()(x, src_key_padding_mask=~is_token)
        got = ours(x, attention_mask=is_token, causal=False)
    else:
        future = torch.ones(7, 7, dtype=torch.bool).triu(1)
        inputs, wanted = [x, memory], theirs.train()(x, memory, future, memory_key_padding_mask=~is_memory)
        got = ours(x, memory=memory, memory_mask=is_memory)
    close(got, wanted)
    upstream = torch.randn_like(got)
    close(
        torch.autograd.grad(got, [*inputs, *map(ours.get_parameter, weights)], upstream),
        torch.autograd.grad(wanted, [*inputs, *weights.values()], upstream),
    )


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("prefix", [0, 1, 4, 9])
def test_who_sees_whom(prefix, window):
    """Values that name their keys show the mask."""
    names = torch.eye(9)[None, None]
    masks = {"causal": False} if prefix == 9 else {"prefix": prefix}
    seen = zoo.attend(names * 0, names * 0, names, zoo.Context.of(names[0], **masks), window=window)[0, 0] > 0
    wanted = [
        [(key <= query or key < prefix) and abs(query - key) < (window or 9) for key in range(9)] for query in range(9)
    ]
    assert seen.tolist() == wanted


@pytest.mark.parametrize("positions", [zoo.RotaryPositions, zoo.ALiBiPositions])
@pytest.mark.parametrize("masks", [{"causal": False}, {"prefix": 3}], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_padding_and_documents_change_nothing(name, masks, positions):
    net, x = body(ATTENTIONS[name], positions=positions), torch.randn(1, 11, 16)
    first, second = (net(part, **masks) for part in x.split([6, 5], 1))
    assert not torch.allclose(first, net(x[:, :6]), atol=1e-3)
    close(net(x, documents=(torch.arange(11) >= 6).long()[None], **masks), torch.cat([first, second], 1))
    close(net(x, attention_mask=lengths_mask([6], 11), **masks)[:, :6], first)
    close(net(x, attention_mask=~lengths_mask([6], 11), **masks)[:, 6:], second)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_prefix_of_another_length_in_each_row_goes_on_from_the_cache(name):
    net, x, prefix, cache = body(ATTENTIONS[name]), torch.randn(2, 9, 16), torch.tensor([2, 5]), zoo.KVCache(9)
    whole = net(x, prefix=prefix)
    close(whole, torch.cat([net(x[row : row + 1], prefix=size) for row, size in enumerate([2, 5])]))
    close(torch.cat([net(part, cache=cache, prefix=prefix) for part in x.split([5, 1, 3], 1)], 1), whole)


@pytest.mark.parametrize("layout", ["plain", "left", "right", "gaps", "documents"])
@pytest.mark.parametrize(
    "masks", [{}, {"causal": False}, {"prefix": torch.tensor([300, 40])}], ids=["causal", "all", "prefix"]
)
@pytest.mark.parametrize("options", [{}, {"window": 50}, {"window": 50, "softcap": 3.0}], ids=str)
def test_long_inputs_equal_the_plain_path(monkeypatch, layout, masks, options):
    net, x = (
        body(partial(zoo.GroupedQueryAttention, **options), n_layers=1),
        torch.randn(2, 600, 16, requires_grad=True),
    )
    is_token = {
        "left": ~lengths_mask([250, 3], 600),
        "right": lengths_mask([250, 590], 600),
        "gaps": torch.rand(2, 600) > 0.3,
    }
    masks = masks | ({"attention_mask": is_token[layout]} if layout in is_token else {})
    masks |= {"documents": (torch.rand(2, 600) < 0.005).cumsum(1)} if layout == "documents" else {}
    weights = torch.randn_like(x) * is_token.get(layout, torch.ones(2, 600))[..., None]

    def result():
        y = net(x, **masks) * weights
        return y, torch.autograd.grad(y.sum(), x)

    tiled = result()
    monkeypatch.setattr(kernel, "CPU_SHORT", 4096)
    close(tiled, result())


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_window_on_a_padded_batch_reads_keys_in_proportion_to_the_length(side):
    is_token = lengths_mask([16_000, 6000], 16_000)
    context = zoo.Context.of(is_token, is_token.flip(1) if side == "left" else is_token)
    coords = TokenCoords(torch.arange(16_000)[None], context.positions, context.is_token)
    plan = tiles.plan(Mask(coords, coords, 256), 96)
    assert sum(keys.stop - keys.start for _, keys in plan) < 8 * 16_000


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("masks", [{"causal": False}, {"prefix": 2}], ids=str)
def test_a_recurrent_mixer_refuses_to_look_ahead(name, masks):
    with pytest.raises(ZooError, match="left to right"):
        zoo.TransformerDecoderBlock(16, 2, 16, attn=name)(torch.randn(1, 4, 16), **masks)


def test_a_memory_is_projected_once_and_survives_a_reordering():
    net, x, memory = body(block=zoo.CrossDecoderBlock), torch.randn(2, 6, 16), torch.randn(2, 5, 16)
    masks, cache = {"memory": memory, "memory_mask": lengths_mask([3, 5], 5)}, zoo.KVCache(6)
    whole = net(x, **masks)
    close(net(x[:, :3], cache=cache, **masks), whole[:, :3])
    with pytest.raises(ZooError, match="another memory"):
        net(x[:, 3:4], cache=cache, memory=memory + 1)
    close(net(x[:, 3:4], cache=cache, **masks), whole[:, 3:4])
    for block in net.blocks:
        block.cross_attn.in_proj_weight.data[16:] = torch.nan
    cache.reorder(torch.tensor([1, 0]))
    close(net(x[:, 4:].flip(0), cache=cache), whole[:, 4:].flip(0))
    assert cache.nbytes == 2 * 2 * 2 * (6 + 5) * 16 * 4


def test_a_memory_of_padding_alone_gives_finite_gradients():
    net, memory = body(block=zoo.CrossDecoderBlock), torch.randn(2, 3, 16, requires_grad=True)
    net(torch.randn(2, 4, 16), memory=memory, memory_mask=lengths_mask([0, 2], 3)).square().sum().backward()
    assert not memory.grad[0].any() and all(weight.grad.isfinite().all() for weight in net.parameters())


def test_a_gpt_is_a_transformer_with_tokens_and_takes_embeddings():
    net, tokens = sharpen(zoo.GPT(20, 16, 2, 2, 12, embedding_scale=3.0)), torch.randint(20, (2, 7))
    stack = zoo.Transformer(16, 2, 2, 12)
    assert stack.load_state_dict(net.state_dict(), strict=False).unexpected_keys == ["embedding.weight", "head.weight"]
    close(net(embeddings=net.embedding(tokens)), net(tokens))
    close(net.head(stack(3 * net.embedding(tokens))), net(tokens))
    with pytest.raises(ZooError, match="needs the tokens"):
        zoo.NGramGPT(20, 16, 2, 1, 12)(embeddings=torch.randn(1, 3, 16))


@pytest.mark.parametrize("prompts", [[[], []], [[3], [4, 5, 6]], [[], [1, 2]]], ids=str)
@pytest.mark.parametrize("block", [zoo.TransformerDecoderBlock, zoo.CrossDecoderBlock])
def test_generation_starts_from_embeddings(prompts, block):
    net, ahead = sharpen(zoo.GPT(20, 16, 2, 2, 16, block=block, tie_head=False)), torch.randn(2, 4, 16)
    memory = torch.randn(2, 3, 16) if net.d_memory else None
    new = zoo.generate(net, prompts, 6, 0.0, embeddings=ahead, prefix=4, memory=memory)
    for row, prompt in enumerate(prompts):
        text = net.embedding(torch.tensor([*prompt, *new[row]]))
        logits = net(
            embeddings=torch.cat([ahead[row], text])[None], prefix=4, memory=None if memory is None else memory[[row]]
        )
        assert logits[0, -7:-1].argmax(1).tolist() == new[row]
    with pytest.raises(ZooError, match="context_length is 16"):
        zoo.generate(net, prompts, 14, embeddings=ahead, memory=memory)


def test_the_blocks_own_dropout():
    block, x = zoo.TransformerDecoderBlock(16, 2, 16, dropout=0.5), torch.randn(8, 8, 16)
    assert (block(x) == x).float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert not (block.eval()(x) == x).any()


@pytest.mark.parametrize(
    "options",
    [
        {"positions": zoo.RotaryPositions},
        {"positions": zoo.ALiBiPositions},
        {"embedding_scale": 4.0},
        {"block": partial(zoo.TransformerDecoderBlock, attn=zoo.DifferentialAttention)},
    ],
)
def test_a_models_blocks_refuse_to_run_without_the_context_that_they_need(options):
    net, tokens = zoo.GPT(20, 16, 2, 2, 8, **options), torch.randint(20, (1, 8))
    with pytest.raises(ZooError, match=r"net\(embeddings=e\)"):
        net.blocks[0](net.embedding(tokens))


@torch.no_grad()
def test_a_cache_remembers_its_prefix_and_can_be_copied_with_its_model():
    net, x, cache, plain = body(), torch.randn(1, 8, 16), zoo.KVCache(8), zoo.KVCache(8)
    net(x[:, :6], cache=cache, prefix=5), net(x[:, :6], cache=plain)
    with pytest.raises(ZooError, match="another prefix"):
        net(x[:, 6:], cache=plain, prefix=4)
    assert not cache.rewind(3) and cache.rewind(5)
    twin, copied = copy.deepcopy((net, cache))
    close(twin(x[:, 5:], cache=copied), net(x, prefix=5)[:, 5:])


def test_a_block_can_make_its_own_layer_an_encoders():
    block, x = zoo.TransformerDecoderBlock(16, 2, 16, attn=ATTENTIONS["window"]), torch.randn(1, 6, 16)
    close(block(x, replace(zoo.Context.of(x), causal=False)), block(x, causal=False))
    close(block(x, replace(zoo.Context.of(x, causal=False), causal=True)), block(x))


def test_calls_that_could_be_misread_are_refused():
    block, cross, x = zoo.TransformerDecoderBlock(16, 2, 16), zoo.CrossDecoderBlock(16, 2, 16), torch.randn(2, 4, 16)
    q = torch.randn(2, 2, 4, 8)
    calls = {
        "mask == 0": lambda: block(x, attention_mask=torch.zeros(2, 4)),
        "memory_mask must be boolean": lambda: cross(x, memory=x, memory_mask=torch.zeros(2, 4)),
        "attend_to_memory": lambda: zoo.attend(q, q[:, :, :3], q[:, :, :3], zoo.Context.of(x)),
        "Pass memory=": lambda: cross(x),
        "No block of this model reads a memory": lambda: body()(x, memory=x),
        r"memory must have the shape \(2": lambda: cross(x, memory=x[:1]),
        "neither a prefix": lambda: block(x, causal=False, prefix=2),
        "nor a cache": lambda: body()(x, causal=False, cache=zoo.KVCache(8)),
        "whole prefix": lambda: body()(x, prefix=5, cache=zoo.KVCache(8)),
        "prefix must be": lambda: block(x, prefix=torch.ones(2, 4, dtype=torch.bool)),
        "holds its own masks": lambda: block(x, zoo.Context.of(x), causal=False),
        "no earlier layer": lambda: zoo.attend(q, None, None, zoo.Context.of(x), shared="global"),
    }
    for message, call in calls.items():
        with pytest.raises(ZooError, match=message):
            call()


def test_a_context_must_serve_all_layers_and_one_step():
    first, second = (zoo.TransformerDecoderBlock(16, 2, 16) for _ in range(2))
    x, token = torch.randn(1, 3, 16), torch.randn(1, 1, 16)

    def prompt_read():
        context = zoo.Context.of(x, cache=zoo.KVCache(12))
        second(first(x, context), context)
        return context

    def a_context_for_each_layer():
        cache = zoo.KVCache(12)
        second(first(x, zoo.Context.of(x, cache=cache)), zoo.Context.of(x, cache=cache))

    def one_context_for_two_steps(cache):
        context = zoo.Context.of(token, cache=cache)
        for _ in range(2):
            second(first(token, context), context)

    def an_outdated_context():
        context = prompt_read()
        zoo.Context.of(x, cache=context.cache)
        first(x, context)

    for use in (
        a_context_for_each_layer,
        lambda: first(token, prompt_read()),
        lambda: one_context_for_two_steps(prompt_read().cache),
        lambda: one_context_for_two_steps(zoo.KVCache(12)),
        an_outdated_context,
    ):
        with pytest.raises(ZooError, match=r"zoo\.Transformer"):
            use()


class ByItself(zoo.Attention):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.qkv = nn.Linear(d_model, 3 * d_model)

    def forward(self, x, context):
        return F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), is_causal=True)[:, 0]


@pytest.mark.slow
def test_a_part_that_attends_by_itself_fails_the_check_of_positions_and_generates_without_the_cache():
    zoo.register(ByItself)
    with pytest.raises(AssertionError, match="positions: ByItself attends by itself, so RotaryPositions does nothing"):
        zoo.check(ByItself)
    net = sharpen(zoo.GPT(20, 16, 2, 2, 16, block=partial(zoo.TransformerDecoderBlock, attn=ByItself), tie_head=False))
    prompts = [[1, 2, 3], [4]]
    for prompt, new in zip(prompts, zoo.generate(net, prompts, 8, 0.0), strict=True):
        assert net(torch.tensor([prompt + new]))[0, -9:-1].argmax(1).tolist() == new
    assert cache_bytes(net) is None
    ahead = torch.randn(2, 3, 16)
    assert zoo.generate(net, prompts, 6, 0.0, embeddings=ahead)[1:] == zoo.generate(
        net, [[4]], 6, 0.0, embeddings=ahead[1:]
    )


class Lagging(zoo.MultiHeadAttention):
    def __init__(self, d_model, n_heads, *, lag=16):
        super().__init__(d_model, n_heads)
        self.lag = lag

    def forward(self, x, context):
        return super().forward(x, context) + x.roll(self.lag, 1) * (torch.arange(x.size(1)) >= self.lag)[:, None]


def test_a_fault_of_the_cache_is_found_also_beyond_the_first_tokens():
    assert cache_bytes(zoo.GPT(20, 16, 2, 1, 64, block=partial(zoo.TransformerDecoderBlock, attn=Lagging))) is None


def test_check_tells_blocks_apart_by_their_options():
    blocks = [zoo.TransformerDecoderBlock(16, 2, 16, attn=partial(Lagging, lag=lag)) for lag in (0, -1)]
    with pytest.raises(AssertionError, match="1, causality"):
        zoo.check(nn.Sequential(*blocks))


class Translator(nn.Module):
    def __init__(self, attn=zoo.MultiHeadAttention, cross_attn=zoo.CrossAttention):
        super().__init__()
        self.encoder = nn.ModuleList(zoo.TransformerDecoderBlock(16, 2, 16, attn=attn) for _ in range(2))
        self.decoder = zoo.Transformer(16, 2, 1, 32, block=partial(zoo.CrossDecoderBlock, cross_attn=cross_attn))

    def forward(self, source, target, source_mask=None):
        for block in self.encoder:
            source = block(source, attention_mask=source_mask, causal=False)
        return self.decoder(target, memory=source, memory_mask=source_mask)


class IgnoresPadding(zoo.CrossAttention):
    def forward(self, x, context):
        return super().forward(x, zoo.Context.of(x, cache=None, memory=context.memory))


class BothWays(ByItself):
    def forward(self, x, context):
        keys = None if context.attention_mask is None else context.attention_mask[:, None, None]
        if context.documents is not None:
            keys = (context.documents[:, :, None] == context.documents[:, None])[:, None]
        return F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), keys)[:, 0]


@pytest.mark.slow
def test_check_takes_any_model_and_knows_what_each_mask_allows():
    example = torch.randn(2, 5, 16), torch.randn(2, 4, 16)
    zoo.check(Translator())
    zoo.check(Translator(BothWays), *example)  # an encoder's attention may look ahead
    with pytest.raises(AssertionError, match=r"encoder\.0, causality"):
        zoo.check(Translator(BothWays))
    with pytest.raises(AssertionError, match=r"encoder\.0, encoder: with causal=False, no position sees a later one"):
        zoo.check(Translator(ByItself), *example)
    with pytest.raises(AssertionError, match="decoder, memory: the logits changed with the padding"):
        zoo.check(Translator(cross_attn=IgnoresPadding))
    with pytest.raises(ZooError, match="holds no zoo"):
        zoo.check(nn.Linear(2, 2))


class Prefixed(nn.Module):
    def __init__(self, attn):
        super().__init__()
        self.body, self.masks = body(attn), {} if attn in RECURRENT else {"prefix": 2}

    def forward(self, source, target, source_mask):
        return self.body(source, attention_mask=source_mask, **self.masks)


def example_of(batch, n_source, n_target):
    is_token = lengths_mask([n_source, *[n_source - 1] * (batch - 1)], n_source)
    return torch.randn(batch, n_source, 16), torch.randn(batch, n_target, 16), is_token


def exported(name):
    model = sharpen(Translator()) if name == "Translator" else Prefixed(name).eval()
    batch, source, target = Dim("batch"), Dim("source", max=700), Dim("target", max=32)
    shapes = [{0: batch, 1: length} for length in (source, target, source)]
    return model, torch.export.export(model, example_of(3, 7, 5), dynamic_shapes=shapes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Translator", "GroupedQueryAttention", "SinkAttention", *RECURRENT])
def test_torch_export_takes_any_batch_size_and_length(name):
    model, program = exported(name)
    for sizes in ((2, 600, 9), (1, 3, 1)):
        inputs = example_of(*sizes)
        close(program.module()(*inputs), model(*inputs), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Translator", "GroupedQueryAttention"])
def test_onnx_takes_any_batch_size_and_length(name):
    model, program = exported(name)
    onnx = torch.onnx.export(program, verbose=False)
    for sizes in ((2, 600, 9), (1, 3, 1)):
        inputs = example_of(*sizes)
        close(onnx(*inputs)[0], model(*inputs).detach(), atol=1e-3)
