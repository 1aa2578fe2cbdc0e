"""The check that activations and updates keep their size as a model widens."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from tests.checks.test_checks import findings, skipped, small
from zoo import registry
from zoo.checks import RunConditions, host, require_trainable, run_checks
from zoo.models.build import shallow_twin


class UnscaledScores(zoo.GroupedQueryAttention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads, scale=1.0)


class UnscaledOwnSoftmax(zoo.MultiHeadAttention):
    def forward(self, x, context):
        q, k, v = F.linear(x, self.in_proj_weight).chunk(3, -1)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        return self.out_proj((q @ k.mT).masked_fill(future, -1e9).softmax(-1) @ v)


class ConstantInit(zoo.MLP):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff, bias=False)
        nn.init.normal_(self[2].weight, std=0.02)


class ScaledInForward(zoo.FeedForward):
    """Its output keeps its size, but a step changes it ever less."""

    def __init__(self, d_model, d_ff):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(d_model, d_model))

    def forward(self, x):
        return F.linear(x, self.weight) * x.size(-1) ** -0.5


class OnlyOneWidth(zoo.MLP):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        assert d_model == 32


@pytest.mark.parametrize(
    ("part", "note"),
    [
        (UnscaledScores, "the scores of a softmax in blocks.0.attn grows"),
        (UnscaledOwnSoftmax, "the scores of a softmax in blocks.0.attn grows"),
        (ConstantInit, "the size of the output of blocks.0.mlp.2 grows"),
        (ScaledInForward, "the update of the output of blocks.0.mlp shrinks"),
    ],
)
def test_the_tensor_is_named(part, note):
    found = findings(small(part), "width")["width"]
    assert found.startswith("ok: ") and note in found


def test_it_never_stops_a_run():
    [warning], _ = require_trainable(small(ConstantInit, context_length=8), RunConditions(8))
    assert "has a note from the check 'width'" in warning
    assert "fails at width 32 or 256" in skipped(small(OnlyOneWidth), "width")["width"]
    assert "too large" in skipped(zoo.GPT(8, 64, 64, 2, 8), "width")["width"]


def test_a_bias_that_outweighs_a_small_output_is_no_finding():
    assert not findings(host(partial(zoo.LatentMixtureOfExperts, bias=True))(context_length=16), "width")


def test_a_shallow_twin_has_each_kind_of_block_once():
    local, full = (
        partial(zoo.TransformerDecoderBlock, attn=partial(zoo.GroupedQueryAttention, window=n)) for n in (4, None)
    )
    convolution = partial(zoo.TransformerDecoderBlock, attn=zoo.GatedShortConv)
    options = {"d_model": 16, "n_heads": 2, "n_layers": 10, "blocks": [local, local, full, local, convolution]}
    twin = shallow_twin(zoo.GPT(8, **options))
    assert [getattr(block.attn, "window", "none") for block in twin.blocks] == [4, None, "none"]
    assert len(shallow_twin(zoo.GPT(8, 16, 2, 10)).blocks) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.names())
def test_a_built_in_keeps_its_sizes(name):
    [result] = run_checks(host(registry.PARTS[name])(context_length=16), "width")
    assert (result.verdict, result.detail) == ("ok", "")
