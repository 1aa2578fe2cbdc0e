"""Parts that change weights after each step: nGPT's renormalisation and QK-clip, from examples/constraints.py."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT, assert_identical, assert_same_curve, callback, finish, metrics, sharpen
from tests.training.test_distributed import FSDP2, launch

PLUGIN = f"--plugin={ROOT}/examples/constraints.py"
NGPT = ["--model.net=NormalisedGPT"]
QK_CLIP = ["--model.net.block.attn=QKClipAttention", "--model.net.block.attn.limit=0.01"]  # low enough to act at once


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("NormalisedGPT", []), ("QKClipAttention", QK_CLIP[1:])])
def test_every_check_passes_without_a_note(zoo_command, name, flags):
    lines = zoo_command("check", name, PLUGIN, *flags).splitlines()
    lines = [line for line in lines if line.split()[:2] not in (["skipped", "memory"], ["skipped", "positions"])]
    assert len(lines) >= 18 and all(line.startswith("ok") and not line[25:] for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [NGPT, QK_CLIP])
def test_a_run_resumes_exactly(fit, flags):
    flags = [PLUGIN, *flags, "--model.net.dropout=0.1", "--data.micro_batch_size=4", "--trainer.max_steps=6"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=5), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")


@pytest.mark.slow
def test_trained_weights_stay_on_the_sphere(fit):
    fit("run", PLUGIN, *NGPT, "--model.lr=0.03")
    net, rows = zoo.load("run")[0], metrics("run")
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    for lengths in (net.embedding.weight.norm(dim=1), net.blocks[1].mlp[2].weight.norm(dim=0)):
        torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_a_clip_brings_the_largest_score_to_the_limit():
    attn = partial(importlib.import_module("examples.constraints").QKClipAttention, limit=0.5)
    block, x = sharpen(zoo.TransformerDecoderBlock(16, 2, 16, attn=attn)).train(), torch.randn(4, 9, 16)

    def largest_scores():
        with zoo.collect() as terms:
            for rows in x.split(2):
                block(rows)
        return terms.totals[block.attn]

    before = largest_scores()
    with torch.no_grad():
        block.attn.update_buffers(before)
    assert (before > 1).all() and largest_scores().tolist() == pytest.approx([0.5, 0.5], rel=1e-4)


@pytest.mark.slow
def test_both_under_fsdp2_match_one_process(fit):
    flags = [PLUGIN, *NGPT, *QK_CLIP, "--trainer.max_steps=6", "--model.optimizer=adamw"]  # Muon may round to bf16
    fit("whole", *flags)
    finish(launch("run", *flags, *FSDP2, "--data.micro_batch_size=2"))
    assert_same_curve("whole", "run")


@pytest.mark.slow
def test_both_can_be_compared(zoo_command, corpus):
    Path("short.yaml").write_text(f"plugin: {ROOT}/examples/constraints.py\ntrainer.max_steps: 2")
    varied = ["--vary=model.net=GPT,NormalisedGPT", "--vary=model.net.block.attn=QKClipAttention"]
    output = zoo_command("compare", "tiny.yaml", "--config=short.yaml", *varied, "--seeds=1", "--out=out")
    assert "NormalisedGPT" in output and "breach" not in output
