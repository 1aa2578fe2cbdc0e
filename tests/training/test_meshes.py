"""Every way to split a run over four ranks gives the losses and weights of one process, and resumes exactly."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zoo
from tests.helpers import ROOT, assert_identical, assert_same_curve, losses, metrics, on_ranks, saved
from zoo import deferred
from zoo.cli import main
from zoo.optim import muon
from zoo.training import FSDP2Strategy, LanguageModel
from zoo.training.mesh import Mesh
from zoo.training.sharding import require_fits_mesh
from zoo.training.trainer import make_trainer

CONFIG = """\
model:
  net:
    d_model: 32
    n_heads: 4
    n_layers: 2
    context_length: 16
    d_ff: 24
    positions: RotaryPositions
    blocks:
      - attn: {class_path: GroupedQueryAttention, n_kv_heads: 2, window: 6}
        mlp: {class_path: MixtureOfExperts, n_experts: 4, bias: true, d_shared: 8}
      - attn: GatedDeltaNet
        mlp:
          class_path: MixtureOfExperts
          n_experts: 16
          router: {class_path: SigmoidRouter, bias_rate: 0.01, balance_loss: 0.01}
  warmup_steps: 1
  weight_decay: 0.1
data: {path: texts.jsonl, global_batch_size: 8, micro_batch_size: 2, mask_documents: true, val_share: 0.03}
trainer: {max_steps: 4, log_every_n_steps: 1, gradient_clip_val: 0.3, accelerator: cpu, precision: 32-true}
keep_every_steps: 2
"""
RECIPES = {
    "plain": [],
    "recomputed": ["--model.net.activation_checkpointing=true", "--model.objective=MultiTokenPrediction"],
    "lora": ["--model.pretrained=base", "--model.lora.rank=2"],
    "tuned": ["--model.pretrained=base", "--model.optimizer=adamw", "--model.lr=0.001"],
    "schedule-free": [
        f"--plugin={ROOT / 'examples/recipes.py'}",
        "--model.optimizer=ScheduleFreeSGD",
        "--model.lr=0.1",
    ],
    "taught": [
        f"--plugin={ROOT / 'examples/recipes.py'}",
        "--model.objective=FadingTeacher",
        "--model.objective.teacher=base",
    ],
}
# A recipe, with expert_parallel and context_parallel.
RUNS = [("plain", 1, 1), ("plain", 2, 1), ("plain", 4, 1), ("plain", 1, 2), ("plain", 1, 4), ("plain", 4, 2)]
RUNS += [(recipe, 2, 2) for recipe in RECIPES]


def train(folder, recipe, *flags):
    argv = ["fit", "--config=mesh.yaml", *RECIPES[recipe], *flags, f"--trainer.default_root_dir={folder}"]
    assert main(argv) == 0, argv


def layout(experts=1, slices=1, shards=True):
    options = {"expert_parallel": experts, "context_parallel": slices, "sharded_checkpoints": shards}
    return ["--trainer.devices=4", "--trainer.strategy=FSDP2Strategy"] + [
        f"--trainer.strategy.{name}={value}" for name, value in options.items()
    ]


def halfway(folder):
    return f"--ckpt_path={folder}/checkpoints/step-2.ckpt"


def on_four_ranks():
    muon.native_bf16, deferred.LARGE = lambda device: False, 300
    for recipe, experts, slices in RUNS:
        train(folder := f"{recipe}-{experts}-{slices}", recipe, *layout(experts, slices))
        if (experts, slices) == (2, 2):
            train(f"{recipe}-resumed", recipe, *layout(experts, slices), halfway(folder))
    train("moved", "plain", *layout(4, 1, shards=False), halfway("plain-1-4"))
    train("from-one", "plain", *layout(2, 2), halfway("plain"))
    train("forked", "plain", *layout(2, 1), halfway("plain-2-2"), "--model.muon_lr=0.01")

    if dist.get_rank() == 0:  # damage that only the last rank reads
        shutil.copytree("plain-2-2", "damaged")
        [file] = Path("damaged/checkpoints/last.ckpt").glob("rank-00003-*")
        file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    dist.barrier()
    train("damaged", "plain", *layout(2, 2))
    assert main(["validate", "plain-2-2", *layout(2, 2)]) == 0


def assert_close(one, other):
    assert_same_curve(one, other, tolerance=1e-5)
    torch.testing.assert_close(saved(one)["state_dict"], saved(other)["state_dict"], rtol=0, atol=1e-4)
    for ours, theirs in zip(metrics(one), metrics(other), strict=True):
        for name in ours.keys() - {"seconds", "tokens_per_second"}:
            assert theirs[name] == pytest.approx(ours[name], rel=1e-4), (other, name)


@pytest.fixture
def config(corpus, monkeypatch):
    monkeypatch.setattr(muon, "native_bf16", lambda device: False)
    Path("mesh.yaml").write_text(CONFIG)
    texts = filter(None, corpus.read_text(encoding="utf-8").splitlines())
    Path("texts.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts), encoding="utf-8")


@pytest.mark.slow
def test_each_layout_matches_one_process_and_resumes_under_any_other(config):
    train("base", "plain", "--seed_everything=1")
    for recipe in RECIPES:
        train(recipe, recipe)
    train("fork", "plain", halfway("plain"), "--model.muon_lr=0.01")
    output = on_ranks(4, on_four_ranks)

    assert saved("plain")["state_dict"]["net.blocks.1.mlp.router.balancing_bias"].any()
    assert all(row["grad_norm"] > 0.3 and row["balance_loss"] for row in metrics("plain"))
    for recipe, experts, slices in RUNS:
        assert_close(recipe, f"{recipe}-{experts}-{slices}")
    for recipe in RECIPES:
        assert_identical(f"{recipe}-2-2", f"{recipe}-resumed")
        weights = [zoo.load(folder)[0].state_dict() for folder in (recipe, f"{recipe}-2-2")]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert not any("teacher" in name for name in saved("taught-2-2")["state_dict"])
    assert "last.ckpt: damaged, so the run goes back to previous.ckpt" in output
    assert_identical("plain-2-2", "damaged")
    assert f"val_loss {losses('plain')[-1][2]:.4f}" in output.rpartition("Run folder")[2]

    train("alone", "plain", halfway("plain-4-2"))
    for folder in ("moved", "from-one", "alone"):
        assert_close("plain", folder)
    assert_close("fork", "forked")
    assert Path("moved/checkpoints/last.ckpt").is_file() and Path("from-one/checkpoints/last.ckpt").is_dir()
    opened = LanguageModel.load_from_checkpoint("plain-2-2/checkpoints/last.ckpt").net
    torch.testing.assert_close(opened.state_dict(), zoo.load("plain-2-2")[0].state_dict())


SHORT = ["--data.micro_batch_size=8", "--trainer.max_steps=2"]


def compiled_on_two_ranks():
    muon.native_bf16, torch.compile = lambda device: False, partial(torch.compile, backend="aot_eager")
    train("compiled", "recomputed", *SHORT, *layout(2, 2), "--trainer.devices=2", "--model.compile=true")


@pytest.mark.slow
def test_compiled_blocks_are_split_and_recomputed(config):
    train("one", "recomputed", *SHORT)
    on_ranks(2, compiled_on_two_ranks)
    assert_close("one", "compiled")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (layout(experts=3), "expert_parallel (3) must divide the 4 devices"),
        ([*layout(slices=2), "--trainer.devices=1"], "For one, add --trainer.strategy auto"),
        (layout(experts=2), "needs a model with a zoo.MixtureOfExperts"),
        (layout(slices=0), "context_parallel must be greater than 0"),
        ([*layout(slices=4), "--data.seq_len=10"], "must divide data.seq_len (10)"),
        ([*layout(slices=2), "--data.global_batch_size=3"], "must divide among 2 groups of 2 devices"),
        (
            [*layout(4), "--model.net.block.mlp=MixtureOfExperts", "--model.net.block.mlp.n_experts=6"],
            "(4) must divide n_experts (6)",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_starts(fit, flags, message):
    assert message in fit("run", *flags, status=1)
    assert not Path("run").exists()


def test_checkpoints_are_sharded_once_the_model_is_large():
    with torch.device("meta"):
        small, large = zoo.GPT(50_000, 256), zoo.GPT(50_000, 768, 12, 12)
    ours, unwanted = (make_trainer({"strategy": FSDP2Strategy(sharded_checkpoints=x)}).strategy for x in (None, False))
    assert [ours.writes_shards(net) for net in (small, large)] == [False, True]
    assert not unwanted.writes_shards(large) and not FSDP2Strategy().writes_shards(large)  # that of a plain Trainer


def test_experts_that_layers_share_are_not_spread():
    net = zoo.GPT(9, 8, 2, 2, block=partial(zoo.TransformerDecoderBlock, mlp=zoo.MixtureOfExperts))
    net.blocks[1].mlp.up_proj = net.blocks[0].mlp.up_proj
    with pytest.raises(ValueError, match="that several layers share"):
        require_fits_mesh(net, Mesh(2, 0, 2, expert_parallel=2))
