import json
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from tests.checks import parts
from tests.helpers import saved
from zoo import registry
from zoo.checks import RunConditions, host, require_trainable, run_checks, slot_of
from zoo.cli import main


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
        return super().forward(x, context if context.is_token is None else zoo.Context.of(x))


class UnusedParameter(zoo.SwiGLU):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        self.spare = nn.Parameter(torch.ones(3))


class OneChannel(zoo.MLP):
    def forward(self, x):
        return super().forward(x).mean(-1, keepdim=True)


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


def small(part, **options):
    if part.__name__ not in registry.PARTS:
        zoo.register(part)
    return host(part)(**{"d_model": 32, "n_layers": 1, "context_length": 160} | options)


def findings(net, *only):
    """What each check says, apart from a plain ok and from being skipped."""
    results = [result for result in run_checks(net, *only) if result.detail and result.verdict != "skipped"]
    return {result.check: f"{result.verdict}: {result.detail}" for result in results}


def skipped(net, *only):
    return {result.check: result.detail for result in run_checks(net, *only) if result.verdict == "skipped"}


LAYOUTS = ["padding", "documents", "cache"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "check", "detail", "also"),
    [
        (AveragesOverTime, "causality", "position 0 changed when position 7 did", LAYOUTS),
        (LeaksBehindAZeroGate, "causality", "position 6 changed when position 7 did", LAYOUTS),
        (LeaksOnlyInTraining, "causality", "(in training)", ["documents"]),
        (MaskOffByOne, "causality", "when position 7 did", [*LAYOUTS, "positions", "width"]),
        (NormOverTheBatch, "batch rows", "row 1 changed when row 0 did", []),
        (IgnoresTheCache, "cache", "position 5 changed", []),
        (IgnoresPadding, "padding", "on the left", []),
        (UnusedParameter, "gradients", "blocks.0.mlp.spare gets no gradient", []),
        (OneChannel, "shape and dtype", "OneChannel turned (3, 96, 32) torch.float32 into (3, 96, 1)", ["width"]),
        (OnlyFp32, "bf16", "test_checks.py, line", []),
        (CancelsInBf16, "bf16", "off those in fp32", []),
        (UnsavedState, "rebuild", "state_dict", []),
        (parts.IgnoresDocuments, "documents", "position 0 of a document changed", []),
        (parts.CachesItsPadding, "cache", "a cache with padding", []),
        (parts.CarriesABuffer, "state", "blocks.0.mlp.mean", []),
        (parts.CarriesAnAttribute, "state", "blocks.0.mlp.last", []),
        (parts.CarriesAList, "state", "the call before", []),
        (parts.CountsItsSteps, "rebuild", "blocks.0.mlp.steps changes in training, but is not saved", []),
        (parts.ChangesItsInput, "inputs", "changed its input in place", []),
        (parts.GlobalGenerators, "checkpointing", "another gradient", []),
        (parts.SummedPenalty, "terms", "when the batch is split", []),
        (parts.DropsTokens, "causality", "(in training)", ["batch rows", "documents"]),
    ],
)
def test_a_broken_part_fails_its_check_and_no_other(part, check, detail, also):
    found = findings(small(part))
    assert list(found) == [check, *also] and found[check].startswith("FAILED") and detail in found[check]


@pytest.mark.parametrize(
    ("part", "check", "detail"),
    [
        (parts.LeaksInLongTraining, "causality", "(in training, on 160 tokens)"),
        (parts.LeaksAtChunkEnds, "causality", "position 63 changed when position 64 did"),
        (parts.LeaksWithDropout, "causality", "(in training, with dropout)"),
        (parts.RescalesItsDropout, "causality", "(in training, with dropout)"),
        (parts.ReplacesTokensByTheMean, "causality", "(in training)"),
        (parts.LeaksOnRareSteps, "causality", "(in training"),
        (parts.LeaksWithGradients, "causality", "(in training)"),
        (parts.LeaksInBf16, "causality", "(under autocast)"),
        (parts.LeaksInFp32, "causality", "(in training)"),
        (parts.LeaksWithDocuments, "causality", "with documents)"),
        (parts.SharesTheFuture, "causality", "(in training)"),
        (parts.IgnoresDocumentsInTraining, "documents", "(in training"),
        (parts.TakesTheFirstRowsDocuments, "documents", "packed with others"),
        (parts.CountsItsOwnPositions, "documents", "packed with others"),
        (parts.TakesTheFirstRowsPadding, "padding", "on the left"),
        (parts.ForgetsItsState, "cache", "position 5 changed"),
        (parts.KeepsStaleWeights, "state", "the weights at the evaluation before"),
        (parts.DropsOutInEvaluation, "randomness", "in evaluation the logits are random"),
        (parts.ChangesASharedValue, "inputs", "context.shared['first']"),
        (parts.RootOfZero, "gradients", "non-finite"),
        (parts.OverflowsWhenLong, "gradients", "rate gets a non-finite gradient (in training, on 160 tokens)"),
        (parts.TalksThroughTheMemo, "checkpointing", "another gradient"),
        (parts.InfinitePenalty, "terms", "'size' is inf"),
        (parts.DetachedPenalty, "terms", "no gradient"),
        (parts.BalancesTheBatch, "terms", "when the batch is split"),
        (parts.AccumulatesAMean, "terms", "Make it a sum"),
        (parts.TakesTheMaximumOfASum, "terms", "when the batch is split"),
        (parts.SpoilsItsWeights, "terms", "is not finite"),
        (parts.LeaksBehindARamp, "causality", "position 5 changed when position 7 did"),
        (parts.LeaksInTheWarmup, "causality", "at step 0 of"),
        (parts.LeaksAtTheEnd, "causality", "at step 99999 of"),
        (parts.NeverUpdates, "terms", "must implement update_buffers"),
        (parts.UnsavedBias, "rebuild", "blocks.0.mlp.bias changes in training, but is not saved"),
    ],
)
def test_a_fault_that_hides_is_found(part, check, detail):
    found = findings(small(part, n_layers=2), check)[check]
    assert found.startswith("FAILED") and detail in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "notes"),
    [
        (parts.Recurrent, {}),
        (parts.KeepsTablesAndStatistics, {}),
        (parts.FrozenMask, {}),
        (parts.Penalty, {}),
        (parts.SortedExperts, {}),
        (parts.BalancingBias, {}),
        (parts.HalvesItsWeights, {}),
        (parts.SavedRamp, {}),
        (parts.Ramp, {"rebuild": "depend on what begin_step sets"}),
        (parts.IdleExperts, {"gradients": "experts.3.0.bias gets no gradient in some steps"}),
        (parts.RunningMean, {"state": "blocks.0.mlp.mean changes in forward"}),
    ],
)
def test_a_sound_part_passes(part, notes):
    found = findings(small(part))
    assert found.keys() == notes.keys()
    assert all(found[check].startswith("ok") and note in found[check] for check, note in notes.items())


def test_a_bias_that_init_clears_is_noted():
    @zoo.register
    class OpenGate(zoo.MLP):
        def __init__(self, d_model, d_ff, *, keeps=()):
            super().__init__(d_model, d_ff)
            nn.init.constant_(self[0].bias, 2.0)
            self.keeps_init = keeps

    def found(init, **options):
        block = partial(zoo.TransformerDecoderBlock, mlp=partial(OpenGate, **options))
        return findings(zoo.GPT(20, 16, 2, 1, 8, block=block, init=init), "init")

    assert "clears blocks.0.mlp.0.bias, which its part set to 2" in found("gpt2")["init"]
    assert found("gpt2", keeps=("0.bias",)) == found("torch") == {}


def test_a_bare_table_that_dwarfs_the_embeddings_is_noted():
    @zoo.register
    class Memory(zoo.MLP):
        def __init__(self, d_model, d_ff, *, std=1.0, keeps=()):
            super().__init__(d_model, d_ff)
            self.table, self.keeps_init = nn.Parameter(std * torch.randn(50, d_model)), keeps

    def found(**options):
        block = partial(zoo.TransformerDecoderBlock, mlp=partial(Memory, **options))
        return findings(zoo.GPT(200, 16, 2, 1, 8, block=block), "init")

    assert "ok: blocks.0.mlp.table starts at a standard deviation of 1, beside 0.02" in found()["init"]
    assert found(std=0.02) == found(keeps=("table",)) == {}


def test_a_check_that_ran_no_trial_is_skipped():
    only_own = dict.fromkeys(["positions", "init"], "it is only for parts of your own")
    assert skipped(zoo.GPT(20, 16, 2, 1, 8)) == only_own | {"memory": "no block reads a memory"}
    assert list(skipped(small(parts.Dense, context_length=8))) == ["positions", "memory"]
    assert list(skipped(small(parts.RunningMean, context_length=8))) == ["positions", "memory", "checkpointing"]


def test_positions_counted_by_the_part_get_advice_and_a_skipped_check_names_its_cause():
    class CountsTokens(zoo.MultiHeadAttention):
        def forward(self, x, context):
            return super().forward(x * torch.arange(1, x.size(1) + 1)[:, None].log1p(), context)

    net = small(CountsTokens, context_length=16)
    assert ["context.positions" in detail for detail in findings(net, *LAYOUTS).values()] == [True] * 3
    assert skipped(net, "padding", "encoder") == {"encoder": "it would repeat the breach of 'padding'"}


def test_an_exception_is_printed_once(capsys):
    @zoo.register
    class Raises(zoo.MLP):
        def forward(self, x):
            raise RuntimeError(f"no luck with {tuple(x.shape)}")

    assert main(["check", "Raises"]) == 1
    out, err = capsys.readouterr()
    assert (out + err).count("no luck") == out.count("FAILED") == 1 and "failed 1 of the checks" in err
    assert [line.split()[1] for line in out.splitlines() if line.startswith("ok")] == ["init"]


class RaisesWithMasks(zoo.MultiHeadAttention):
    def forward(self, x, context):
        assert context.is_token is None and context.documents is None, "no masks"
        return super().forward(x, context)


def test_a_known_exception_still_stops_a_run_that_meets_it():
    net = small(RaisesWithMasks, context_length=8)
    [warning], _ = require_trainable(net, RunConditions(8))
    assert "no masks" in warning
    with pytest.raises(ValueError, match="--allow_breach documents"):
        require_trainable(net, RunConditions(8, mask_documents=True), ["causality"])


def test_a_run_is_warned_of_a_parts_own_generator_but_not_of_the_global_ones():
    for part, is_warned in ((parts.OwnGenerator, True), (parts.GlobalGenerators, False)):
        warnings, _ = require_trainable(small(part, context_length=8), RunConditions(8))
        assert any("a resumed run differs" in line for line in warnings) == is_warned


def test_random_numbers_out_of_reach_are_not_taken_for_a_leak():
    found = findings(small(parts.UnseededGenerator), "causality", "randomness")
    assert "ok: not checked in training" in found["causality"] and "ok: training draws" in found["randomness"]


@pytest.mark.slow
def test_check_raises_for_a_breach_and_warns_of_a_note():
    with pytest.raises(AssertionError, match=r"causality: .* \(on 1024 tokens\)"):
        zoo.check(zoo.register(parts.LeaksBeyond512))
    with pytest.warns(UserWarning, match="changes in forward"):
        zoo.check(small(parts.RunningMean, context_length=8))


@pytest.mark.parametrize("context_length", [1, 2, 3])
def test_the_shortest_contexts_pass(context_length):
    zoo.check(small(parts.Recurrent, context_length=context_length))


def test_checking_a_model_leaves_it_and_the_generators_alone():
    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    net = zoo.GPT(20, 16, 2, 1, 8, init="zero", dropout=0.1)
    weights, before = {key: value.clone() for key, value in net.state_dict().items()}, generators()
    zoo.check(net)
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net.training and generators() == before


def test_a_zero_initialised_model_hides_no_leak():
    block = partial(zoo.TransformerDecoderBlock, mlp=zoo.register(AveragesOverTime))
    with pytest.raises(AssertionError, match="causality"):
        zoo.check(zoo.GPT(20, 16, 2, 1, 8, init="zero", tie_head=False, block=block))


def test_a_leak_far_into_the_context_is_found():
    class LeaksLate(zoo.MLP):
        def forward(self, x):
            return super().forward(torch.cat([x[:, :128], x[:, 128:].flip(1)], 1))

    with pytest.raises(AssertionError, match="causality"):
        zoo.check(small(LeaksLate))


def test_a_loss_that_is_not_the_logits_is_found():
    class SumsItsLoss(zoo.GPT):
        def forward(self, tokens, targets=None):
            return super().forward(tokens, targets) * (1 if targets is None else tokens.numel())

    with pytest.raises(AssertionError, match="loss: in evaluation"):
        zoo.check(small(SumsItsLoss, context_length=16))


def test_rounding_that_a_steep_part_blows_up_is_no_fault_of_the_cache():
    class Steep(zoo.MLP):
        def forward(self, x):
            return self[2](torch.sin(300 * self[0](x)))

    assert [result.verdict for result in run_checks(host(Steep)(context_length=160), "cache", "padding")] == [
        "ok",
        "ok",
    ]


def test_the_noise_does_not_make_a_deep_model_fail_in_bf16():
    assert not findings(host(zoo.GatedDeltaNet)(d_model=32, n_layers=24, context_length=16), "bf16")
    assert "off those in fp32" in findings(small(CancelsInBf16, n_layers=6, context_length=16), "bf16")["bf16"]


def test_a_part_of_a_new_role_is_put_into_the_slot_that_takes_it():
    class Gate(registry.Part):
        sizes = ("d_model",)

    class LeakyGate(Gate):
        def __init__(self, d_model):
            super().__init__()

        def forward(self, x):
            return x.flip(1)

    class Gated(zoo.SwiGLU):
        def __init__(self, d_model, d_ff, *, gate: Callable[[int], Gate] | None = None):
            super().__init__(d_model, d_ff)
            self.gate = gate(d_model)

        def forward(self, x):
            return super().forward(x * self.gate(x))

    with pytest.raises(ValueError, match="LeakyGate is not a part of the model"):
        zoo.check(zoo.register(LeakyGate))
    zoo.register(Gated)
    assert slot_of(LeakyGate) == "model.net.block.mlp.gate"
    assert findings(small(LeakyGate), "causality")["causality"].startswith("FAILED")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "check", "settings", "options"),
    [
        (parts.IgnoresDocuments, "documents", {"mask_documents": True}, {}),
        (parts.LeaksInLongTraining, "causality", {"seq_len": 160}, {"context_length": 160}),
        (parts.LeaksInBf16, "causality", {"precision": "bf16-mixed"}, {}),
        (OnlyFp32, "bf16", {"precision": "bf16-true"}, {}),
        (NormOverTheBatch, "batch rows", {"micro_batch_size": 2}, {}),
        (parts.SummedPenalty, "terms", {"micro_batches": 2}, {}),
        (UnusedParameter, "gradients", {"ranks": 2}, {}),
        (parts.TalksThroughTheMemo, "checkpointing", {"activation_checkpointing": True}, {}),
    ],
)
def test_a_run_is_refused_only_for_a_breach_that_it_reaches(part, check, settings, options):
    net, plain = small(part, **{"context_length": 8} | options), RunConditions(8, micro_batch_size=1)
    warnings, breaches = require_trainable(net, plain)
    assert f"fails the check {check!r}" in warnings[0] and not breaches
    with pytest.raises(ValueError, match=f"--allow_breach {check.replace(' ', '_')}"):
        require_trainable(net, replace(plain, **settings))


def test_a_leak_with_dropout_is_reached_by_a_model_that_has_some():
    assert "with dropout" in require_trainable(small(parts.LeaksWithDropout, context_length=8), RunConditions(8))[0][0]
    with pytest.raises(ValueError, match="causality"):
        require_trainable(small(parts.LeaksWithDropout, context_length=8, dropout=0.1), RunConditions(8))


def test_each_breach_must_be_allowed_by_name_and_only_those_found_are_kept():
    net = small(parts.DropsTokens, context_length=16)
    with pytest.raises(ValueError, match=r"add --allow_breach batch_rows\.$"):
        require_trainable(net, RunConditions(16), ["causality"])
    assert require_trainable(net, RunConditions(16), ["cache", "batch_rows", "causality"])[1] == [
        "causality",
        "batch rows",
    ]
    with pytest.raises(ValueError, match="Did you mean causality"):
        require_trainable(zoo.GPT(8, 8), RunConditions(16), ["casuality"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "settings", "warning"),
    [
        (parts.UnsavedBias, {}, "is not saved"),
        (parts.RunningMean, {"micro_batches": 2}, "changes in forward"),
        (parts.RunningMean, {}, None),
        (parts.IdleExperts, {"ranks": 2}, "fails on several devices"),
    ],
)
def test_a_run_is_warned_of_what_would_break_its_promises(part, settings, warning):
    warnings, _ = require_trainable(small(part, context_length=8), RunConditions(8, **settings))
    assert [warning in line for line in warnings] == [True] if warning else not warnings


def test_a_model_of_built_in_parts_is_only_called_once_and_never_through_a_users_hook(monkeypatch):
    net, calls = zoo.GPT(8, 8), []
    monkeypatch.setattr(zoo.GPT, "forward", lambda *args: calls.append(args))
    assert require_trainable(net, RunConditions(16)) == ([], []) and len(calls) == 1
    net.register_forward_hook(lambda *args: calls.append(args))
    assert require_trainable(net, RunConditions(16)) == ([], []) and len(calls) == 1


@pytest.mark.slow
def test_a_run_with_an_allowed_breach_says_so_and_keeps_its_leave(fit, zoo_command):
    zoo.register(AveragesOverTime)
    leaky = ["--model.net.block.mlp=AveragesOverTime", "--trainer.max_steps=1"]
    assert "--allow_breach causality" in fit("run", *leaky, status=1) and not Path("run").exists()
    output = fit("run", *leaky, "--allow_breach", "causality", "--allow_breach", "loss")
    assert "That breach is allowed" in output and "despite a breach of causality, so" in output
    assert json.loads(Path("run/run.json").read_text())["breaches"] == saved("run")["run"]["breaches"] == ["causality"]
    for steps, way in ((2, "--config=run/config.yaml"), (3, "--ckpt_path=run/checkpoints/last.ckpt")):
        assert "despite a breach of causality" in zoo_command("fit", way, f"--trainer.max_steps={steps}")
    assert "val_bpb" in zoo_command("validate", "run")


@pytest.mark.slow
def test_fit_refuses_a_part_that_ignores_documents_only_when_they_are_masked(fit):
    zoo.register(parts.IgnoresDocuments)
    flags = ["--model.net.block.attn=IgnoresDocuments", "--trainer.max_steps=1"]
    assert "--allow_breach documents" in fit("masked", *flags, "--data.mask_documents=true", status=1)
    assert "a run with data.mask_documents will be wrong" in fit("run", *flags)


@pytest.mark.slow
def test_a_comparison_names_an_allowed_breach(zoo_command, corpus):
    Path("leaky.py").write_text(
        "import zoo\n@zoo.register\nclass Leaky(zoo.MLP):\n    def forward(self, x): return super().forward(x.flip(1))"
    )
    Path("allow.yaml").write_text("allow_breach: [causality]\nplugin: leaky.py\ntrainer.max_steps: 1")
    flags = ["--config=allow.yaml", "--vary=model.net.block.mlp=MLP,Leaky", "--seeds=1", "--out=out"]
    output = zoo_command("compare", "tiny.yaml", *flags)
    for text in (output, Path("out/report.md").read_text()):
        assert "mlp=Leaky trained despite a breach of causality" in text and "MLP trained despite" not in text
