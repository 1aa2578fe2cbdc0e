from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from zoo.lab.checks import host, run_checks


class AveragesOverTime(zoo.MLP):
    def forward(self, x):
        return super().forward(x + x.mean(1, keepdim=True))


class LeaksBehindAZeroGate(zoo.FeedForward):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.gate, self.out = nn.Parameter(torch.zeros(())), nn.Linear(d_model, d_model)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        return self.out(x + self.gate.relu() * x.roll(-1, 1))


class LeaksOnlyInTraining(zoo.MLP):
    def forward(self, x):
        return super().forward(x.flip(1) if self.training else x)


class NormOverTheBatch(zoo.LayerNorm):
    def forward(self, x):
        return super().forward(x - 0.5 * x.mean(0))


class OwnKernel(zoo.MultiHeadAttention):
    """Bypasses `attend`, and with it the cache and the padding."""

    diagonal = 0

    def forward(self, x, context):
        q, k, v = F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        mask = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril(self.diagonal)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v, mask))


class MaskOffByOne(OwnKernel):
    diagonal = 1


class IgnoresTheCache(zoo.MultiHeadAttention):
    def forward(self, x, context):
        return super().forward(x, context if context.cache is None else replace(context, cache=None))


class IgnoresPadding(zoo.MultiHeadAttention):
    def forward(self, x, context):
        return super().forward(x, context if context.real is None else zoo.Context.of(x))


class UnusedParameter(zoo.SwiGLU):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        self.spare = nn.Parameter(torch.ones(3))


class OneChannel(zoo.MLP):
    def forward(self, x):
        return super().forward(x)[..., :1]


class OnlyFp32(zoo.MLP):
    def forward(self, x):
        return super().forward(x) @ torch.eye(x.size(-1))


class CancelsInBf16(zoo.MLP):
    def forward(self, x):
        return (super().forward(x) + 500) - 500


class UnsavedState(zoo.SwiGLU):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        self.register_buffer("signs", torch.randn(d_model).sign(), persistent=False)

    def forward(self, x):
        return super().forward(x * self.signs)


@pytest.mark.parametrize(
    ("part", "check", "detail", "also"),
    [
        (AveragesOverTime, "causality", "position 0 changed when position 7 did", ["padding", "cache"]),
        (LeaksBehindAZeroGate, "causality", "position 5 changed when position 7 did", ["padding", "cache"]),
        (LeaksOnlyInTraining, "causality", "(in training)", []),
        (MaskOffByOne, "causality", "when position 7 did", ["padding", "cache"]),
        (NormOverTheBatch, "batch rows", "row 1 changed when row 0 did", []),
        (IgnoresTheCache, "cache", "position 5 changed", []),
        (IgnoresPadding, "padding", "on the left", []),
        (UnusedParameter, "gradients", "blocks.0.mlp.spare gets no gradient", []),
        (OneChannel, "shape and dtype", "OneChannel turned (3, 96, 64) torch.float32 into (3, 96, 1)", []),
        (OnlyFp32, "bf16", "test_checks.py, line", []),
        (CancelsInBf16, "bf16", "off those in fp32", []),
        (UnsavedState, "rebuild", "state_dict", []),
    ],
)
def test_a_broken_part_fails_its_check_and_no_other(part, check, detail, also):
    zoo.register(part)
    failed = {result.check: result.detail for result in run_checks(host(part)()) if result.verdict == "FAILED"}
    assert list(failed) == [check, *also] and detail in failed[check]
    with pytest.raises(AssertionError, match=check):
        zoo.check(part)


def test_checking_a_model_leaves_it_and_the_generator_alone():
    net = zoo.GPT(20, 16, 2, 1, 8, init="zero", dropout=0.1)
    weights, state = {key: value.clone() for key, value in net.state_dict().items()}, torch.get_rng_state()
    zoo.check(net)
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net.training and torch.equal(state, torch.get_rng_state())


def test_a_zero_initialised_model_hides_no_leak():
    block = partial(zoo.TransformerDecoderBlock, mlp=zoo.register(AveragesOverTime))
    with pytest.raises(AssertionError, match="causality"):
        zoo.check(zoo.GPT(20, 16, 2, 1, 8, init="zero", tie_head=False, block=block))


def test_a_leak_far_into_the_context_is_found():
    class LeaksLate(zoo.MLP):
        def forward(self, x):
            return super().forward(torch.cat([x[:, :128], x[:, 128:].flip(1)], 1))

    with pytest.raises(AssertionError, match="causality"):
        zoo.check(zoo.register(LeaksLate))


def test_a_loss_that_is_not_the_logits_is_found():
    class SumsItsLoss(zoo.GPT):
        def forward(self, tokens, targets=None):
            return super().forward(tokens, targets) * (1 if targets is None else tokens.numel())

    with pytest.raises(AssertionError, match="loss: in evaluation"):
        zoo.check(zoo.register(SumsItsLoss))


def test_rounding_that_a_steep_part_blows_up_is_no_fault_of_the_cache():
    class Steep(zoo.MLP):
        def forward(self, x):
            return self[2](torch.sin(300 * self[0](x)))

    assert [result.verdict for result in run_checks(host(Steep)(), "cache", "padding")] == ["ok", "ok"]
