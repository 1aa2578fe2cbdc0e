"""The attentions in examples/attentions.py pass every check, and do what their papers say."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import ROOT, sharpen
from zoo import registry
from zoo.kernels import attention as kernel
from zoo.models.cost import cache_bytes
from zoo.plugins import load_plugins

NAMES = ["ForgettingAttention", "IndexedAttention", "BlockAttention", "StridedAttention"]


@pytest.fixture(autouse=True)
def attentions():
    load_plugins([str(ROOT / "examples/attentions.py")])
    return sys.modules["attentions"]


def gpt(*names):
    blocks = [partial(zoo.TransformerDecoderBlock, attn=name) for name in names]
    return zoo.GPT(64, 32, 2, 2, 600, blocks=blocks, positions=zoo.RotaryPositions)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [*([name] for name in NAMES), ["SharingAttention", "ReusingAttention"]], ids=str)
def test_it_passes_every_check(names):
    zoo.check(gpt(*names))


def test_a_layer_that_reuses_keys_adds_nothing_to_the_cache():
    assert (
        cache_bytes(gpt("SharingAttention", "ReusingAttention").eval())[0] * 2
        == cache_bytes(gpt("SharingAttention").eval())[0]
    )


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_its_definition(name):
    part, x = sharpen(registry.PARTS[name](16, 2)), torch.randn(1, 40, 16)
    q, k, v = part.qkv(x).view(40, 3, 2, 8).permute(1, 2, 0, 3)
    scores = torch.full((2, 40, 40), -torch.inf)
    for head, query in torch.cartesian_prod(torch.arange(2), torch.arange(40)).tolist():
        keys, bias = list(range(query + 1)), torch.zeros(40)
        if name == "ForgettingAttention":
            gates = F.logsigmoid(part.gate(x))[0, :, head]
            bias = torch.stack([gates[key + 1 : query + 1].sum() for key in range(40)])
        elif name == "IndexedAttention":
            asking, answering = part.indexer(x)[0].chunk(2, -1)
            bias = answering @ asking[query]
            keys = sorted(keys, key=lambda key, bias=bias: -bias[key])[:16]
        elif name == "BlockAttention":
            matches = k[head].view(5, 8, 8).mean(1) @ q[head, query]
            blocks = [query // 8, *matches[: query // 8].argsort(descending=True)[:2].tolist()]
            keys = [key for key in keys if key // 8 in blocks]
        else:
            keys = [key for key in keys if query - key < 8 or (query - key) % 8 == 0]
        scores[head, query, keys] = k[head, keys] @ q[head, query] / 8**0.5 + bias[keys]
    wanted = part.out((scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    torch.testing.assert_close(part(x, zoo.Context.of(x))[0], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_long_input_is_taken_in_tiles(name, monkeypatch):
    part, x, sizes = (
        sharpen(registry.PARTS[name](16, 2)).double(),
        torch.randn(1, 600, 16).double().requires_grad_(),
        [],
    )
    plain = kernel.plain_attention
    monkeypatch.setattr(
        kernel, "plain_attention", lambda q, *rest, **more: sizes.append(q.size(2)) or plain(q, *rest, **more)
    )

    def result():
        y = part(x, zoo.Context.of(x))
        return y, torch.autograd.grad(y.square().sum(), x)

    tiled = result()
    assert max(sizes) == kernel.CPU_TILE
    monkeypatch.setattr(kernel, "CPU_SHORT", 4096)
    torch.testing.assert_close(tiled, result())


def test_a_query_that_a_rule_leaves_no_key_gives_zeros():
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    y = zoo.attend(q, q, q, zoo.Context.of(q[0]), sees=lambda pairs: pairs.k_position < pairs.q_position)
    y.sum().backward()
    assert not y[0, 0, 0].any() and y[0, 0, 1].equal(q[0, 0, 0]) and q.grad.isfinite().all()
