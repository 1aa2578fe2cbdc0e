"""Rates that follow the width, the batch and the length."""

from functools import partial

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

import zoo
from tests.helpers import assert_identical, assert_same_curve, callback, saved
from tests.test_registry import NAMES, some_model
from zoo.errors import ZooError
from zoo.training import LanguageModel

RATES = {"lr": 0.01, "muon_lr": 0.02, "embedding_lr": 0.1, "weight_decay": 0.5}


class Undeclared(zoo.FeedForward):
    def __init__(self, d_model, d_ff, *, d_small: int = 8):
        super().__init__()
        self.narrow, self.from_narrow = nn.Linear(d_model, d_model // 8), nn.Linear(d_model // 8, d_ff)
        self.small, self.from_small = nn.Linear(d_ff, d_small), nn.Linear(d_small, d_model)
        self.depthwise, self.conv = nn.Conv1d(d_model, d_model, 3, groups=d_model), nn.Conv1d(d_model, 4, 3)
        self.total = float(torch.ones(d_model).sum())  # which the meta device cannot give


def rates(net, **settings):
    groups = LanguageModel(net, **RATES | settings).configure_optimizers().param_groups
    return {name: (group["lr"], group["weight_decay"]) for group in groups for name in group["param_names"]}


def gpt(d_model=64, **parts):
    return zoo.GPT(20, d_model, 4, 1, 8, d_ff=88, tie_head=False, block=partial(zoo.TransformerDecoderBlock, **parts))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_each_kind_follows_its_fan_in(optimizer):
    found = rates(gpt(mlp=Undeclared), optimizer=optimizer, base_width=16, objective="MultiTokenPrediction")
    growing, fixed = ((0.02, 0.125), (0.02, 0.5)) if optimizer == "muon" else ((0.0025, 0.5), (0.01, 0.5))
    for name in ("attn.out_proj", "mlp.narrow", "mlp.from_narrow"):
        assert found[f"blocks.0.{name}.weight"] == growing
    of_fixed_rows = (0.01, 0.25) if optimizer == "muon" else growing
    assert found["blocks.0.attn.in_proj_weight"] == found["blocks.0.mlp.small.weight"] == of_fixed_rows
    assert found["blocks.0.mlp.from_small.weight"] == fixed
    assert found["head.weight"] == found["blocks.0.mlp.conv.weight"] == (0.0025, 0.5)
    assert found["objective.layers.0.weight"] == (0.0025, 0.5)
    assert found["blocks.0.mlp.depthwise.weight"] == (0.01, 0.5)
    assert found["embedding.weight"] == found["positions.table.weight"] == (0.1, 0)
    assert found["norm.weight"] == found["blocks.0.mlp.small.bias"] == (0.01, 0)


def test_widths_that_a_config_sets_grow_with_the_model():
    parts = {"attn": partial(zoo.LatentAttention, kv_rank=8, head_dim=4)}
    found = rates(gpt(mlp=partial(zoo.MixtureOfExperts, d_expert=6), **parts), optimizer="adamw", base_width=128)
    for name in ("attn.kv_up_proj", "attn.out_proj", "mlp.down_proj", "mlp.router"):
        assert found[f"blocks.0.{name}.weight"] == (0.02, 0.5)


@pytest.mark.parametrize("name", NAMES)
def test_it_touches_no_weight_and_changes_nothing_at_the_base_width(name):
    net = some_model(name, 0)
    weights, generator = nn.utils.parameters_to_vector(net.parameters()), torch.get_rng_state()
    plain, scaled = rates(net), rates(net, base_width=4)
    assert rates(net, base_width=16) == plain != scaled
    for key, (lr, decay) in scaled.items():  # the decay of a step
        assert lr * decay in [pytest.approx(plain[key][0] * plain[key][1] * share) for share in (1, 0.25)]
    assert weights.equal(nn.utils.parameters_to_vector(net.parameters())) and generator.equal(torch.get_rng_state())


def test_what_has_no_rule_is_refused():
    with pytest.raises(ZooError, match="none for SGD"):
        rates(gpt(), optimizer="SGD", base_width=16)
    with pytest.raises(ZooError, match="base_width"):
        rates(gpt(), base_width=0)
    with pytest.raises(ZooError, match="option d_model"):
        rates(type("Plain", (zoo.Decoder,), {})(), base_width=16)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_a_fork_takes_another_base_width(fit):
    flags = ["--model.base_width=8", "--model.weight_decay=0.1", "--model.net.tie_head=false"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=6), status=143)
    fit("fork", *flags, "--ckpt_path=run/checkpoints/last.ckpt", "--model.base_width=4")
    fit("run", *flags)
    assert_identical("whole", "run")
    for run, scale in (("run", 0.5), ("fork", 0.25)):
        groups = {group["name"]: group for group in saved(run)["optimizer_states"][0]["param_groups"]}
        assert groups["head"]["peak_lr"] == 0.003 * scale and groups["hidden"]["weight_decay"] == 0.1 * scale
        assert groups["head"]["width_scale"] == scale


@pytest.mark.slow
def test_the_rates_follow_the_batch_and_the_length(fit):
    """A run of 12 steps of 128 tokens, against rates that were tuned on 6 steps of 32."""
    factor = 4**0.5 * 8**-0.32
    fit("rule", "--model.base_batch_tokens=32", "--model.base_run_tokens=192")
    fit("by_hand", f"--model.lr={0.003 * factor}", f"--model.muon_lr={0.02 * factor}")
    assert_same_curve("rule", "by_hand", tolerance=2e-3)  # Muon may iterate in bf16
    ours, wanted = (saved(run)["optimizer_states"][0]["param_groups"] for run in ("rule", "by_hand"))
    assert [group["lr"] for group in ours] == pytest.approx([group["lr"] for group in wanted])


def test_a_loader_of_unknown_tokens_is_refused():
    loader = DataLoader([(torch.zeros(8, dtype=torch.long),) * 2])
    with pytest.raises(ZooError, match="need a TextData"):
        Trainer(max_steps=1, devices=1, logger=False).fit(LanguageModel(gpt(), base_run_tokens=8), loader)
