"""Experts and recurrent mixers in a real run: one process, split batches, DDP and FSDP2 all agree."""

from pathlib import Path

import pytest
import torch

from tests.helpers import finish, metrics, saved
from tests.training.test_distributed import DDP, FSDP2, launch
from zoo.optim import muon

# The first layer has more experts than a step has tokens, so some are always idle. An odd number shards unevenly.
CONFIG = """\
model:
  net:
    blocks:
      - attn: GatedDeltaNet
        mlp: {class_path: MixtureOfExperts, n_experts: 131, top_k: 1, d_expert: 8, router: {normalize: false}}
      - attn: {class_path: Mamba2, state_size: 8}
        mlp: {class_path: MixtureOfExperts, n_experts: 5, bias: true, shared_gate: true, router: SigmoidRouter}
trainer: {max_steps: 4}
"""
FLAGS = ["--config=experts.yaml"]
COLUMNS = ("train_loss", "val_loss", "balance_loss", "max_load")
# An expert that saw one token has a gradient of rank 1. In bf16, Muon would scale its rounding errors up to that size.
MUON_IN_FP32 = "from zoo.optim import muon\nmuon.native_bf16 = lambda device: False\n"


@pytest.fixture
def whole(fit, monkeypatch):
    monkeypatch.setattr(muon, "native_bf16", lambda device: False)
    Path("experts.yaml").write_text(CONFIG)
    return fit("whole", *FLAGS)


def assert_same_run(folder):
    one, other = ([row[name] for row in metrics(run) for name in COLUMNS if name in row] for run in ("whole", folder))
    torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-4)
    one, other = (saved(run)["state_dict"] for run in ("whole", folder))
    torch.testing.assert_close(one, other, rtol=0, atol=5e-4)
    bias = "net.blocks.1.mlp.router.balancing_bias"
    assert torch.equal(one[bias], other[bias]) and 0.002 < one[bias].abs().max() < 0.0041


@pytest.mark.slow
def test_any_split_of_the_batch_gives_the_same_run(whole, fit):
    assert " active)" in whole and all(name in metrics("whole")[-1] for name in COLUMNS)
    fit("split", *FLAGS, "--data.micro_batch_size=1", "--model.net.activation_checkpointing=true")
    assert_same_run("split")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [DDP, FSDP2], ids=["ddp", "fsdp2"])
def test_two_ranks_with_idle_experts_match_one_process(whole, strategy):
    Path("muon_in_fp32.py").write_text(MUON_IN_FP32)
    finish(launch("run", *FLAGS, *strategy, "--plugin=muon_in_fp32.py", "--data.micro_batch_size=2"))
    assert_same_run("run")
