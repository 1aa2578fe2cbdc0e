import os
import re
from pathlib import Path

import pytest
import torch

import zoo
from benchmarks.memory import in_bytes
from benchmarks.scaling import plan
from tests.test_deferred import PRESETS
from zoo.batch import Batch
from zoo.components import head
from zoo.kernels.collectives import all_gather
from zoo.optim import muon
from zoo.training import LanguageModel
from zoo.training.simulation import Tracker, as_first_rank

WIDE = "--config=tiny.yaml --model.net.d_model=256 --model.net.context_length=256 --model.optimizer=adamw"
FSDP2 = "--trainer.strategy=FSDP2Strategy --trainer.devices=8"


@pytest.fixture(autouse=True)
def no_traces_of_a_launch(monkeypatch, corpus):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def peak(lines):
    return in_bytes(lines["Memory per device"].split(", of")[0])


@pytest.mark.slow
def test_its_memory_is_that_of_real_tensors_in_real_steps():
    lines = plan(WIDE)
    with Tracker() as tracker:
        model = LanguageModel(zoo.GPT(257, 256, 2, 2, 256), optimizer="adamw")
        optimizer, tokens = model.configure_optimizers(), torch.randint(257, (8, 256))
        for _ in range(2):
            model(Batch(tokens, tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
    count = sum(weight.numel() for weight in model.parameters())
    assert lines["Parameters"] == f"{count:,}" and lines["Run"] == "12 steps, 24,576 tokens"
    assert in_bytes(lines["Memory per device"]) == pytest.approx(12 * count, rel=0.01)
    assert peak(lines) == pytest.approx(tracker.peak_bytes, rel=0.02)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_what_a_step_sends():
    count = int((ddp := plan(f"{WIDE} --trainer.devices=8"))["Parameters"].replace(",", ""))
    assert in_bytes(ddp["Sent per step"]) == pytest.approx(2 * 4 * count * 7 / 8, rel=0.01)
    once, twice = (plan(f"{WIDE} {FSDP2} --data.global_batch_size={n} --data.micro_batch_size=1") for n in (8, 16))
    assert in_bytes(once["Sent per step"]) == pytest.approx(3 * 4 * count * 7 / 8, rel=0.05)  # the root stays gathered
    assert in_bytes(twice["Sent per step"]) == pytest.approx(2 * in_bytes(once["Sent per step"]), rel=0.01)
    assert in_bytes(once["Memory per device"]) == pytest.approx(12 * count / 8, rel=0.05)


def test_a_gather_counts_every_ranks_piece():
    with as_first_rank(8), Tracker() as tracker:
        all_gather(torch.zeros(1000), torch.distributed.group.WORLD)
    assert [call.bytes_sent for call in tracker.calls] == [7 * 4000]


@pytest.mark.slow
def test_the_largest_micro_batch_fits_and_the_next_does_not():
    def advice(gigabytes):
        return plan(f"{WIDE} --memory={gigabytes}")[f"With {gigabytes:g} GB"]

    two, four = (peak(plan(f"{WIDE} --data.micro_batch_size={rows}")) for rows in (2, 4))
    assert re.match(r"--data.micro_batch_size 2\b", advice(round((two + four) / 2 / 0.9e9, 3)))
    assert "not even one" in advice(0.001)


@pytest.mark.slow
def test_a_model_beyond_this_machine():
    flags = f"--config=tiny_gpt_oss.yaml {FSDP2} --trainer.num_nodes=8 --data.path=corpus.txt --model.net.d_ff=500000"
    lines = plan(f"{flags} --model.net.d_model=16384 --data.global_batch_size=64 --trainer.strategy.expert_parallel=4")
    assert int(lines["Parameters"].split()[0].replace(",", "")) > 1e11


@pytest.mark.slow
def test_splitting_a_long_context_splits_the_memory():
    flags = f"--config=tiny_gpt_oss.yaml {FSDP2} --data.path=corpus.txt --model.net.context_length=4096"
    whole, split = (plan(f"{flags} --data.micro_batch_size=1 --trainer.strategy.context_parallel={n}") for n in (1, 4))
    assert peak(split) < 0.35 * peak(whole)
    assert whole["Micro-batches"] == "4 per device and step, of size 1" and split["Micro-batches"].startswith("16 ")
    assert split["Layout"] == "8 GPUs, FSDP2, context_parallel 4, bf16-mixed"


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_can_be_planned(name):
    assert peak(plan(f"--config={name} --data.path=corpus.txt {FSDP2} --trainer.strategy.context_parallel=2")) > 0


@pytest.mark.slow
def test_a_lora_run_holds_no_optimizer_state_for_its_base(fit):
    fit("base", "--model.net.d_model=128", "--trainer.max_steps=1")
    flags = "--model.pretrained=base --data.path=corpus.txt --model.optimizer=adamw"
    full, lora = (in_bytes(plan(f"{flags} {more}")["Memory per device"]) for more in ("", "--model.lora.rank=1"))
    assert full / 3 < lora < full / 2.5


def test_what_it_cannot_plan_is_refused(zoo_command):
    assert "Give the settings" in zoo_command("plan", status=1)
    assert "--memory must be" in zoo_command("plan", "--config=tiny.yaml", "--memory=0", status=1)
    assert "divide among 3 devices" in zoo_command("plan", "--config=tiny.yaml", "--trainer.devices=3", status=1)


@pytest.mark.parametrize(("accelerator", "dtype"), [("cpu", torch.float32), ("gpu", torch.bfloat16)])
def test_kernels_choose_as_on_the_planned_device(accelerator, dtype, monkeypatch):
    seen, orthogonalise, chunk_rows = set(), zoo.Muon.orthogonalise, head.Head._chunk_rows
    monkeypatch.setattr(muon, "native_bf16", lambda device: False)
    monkeypatch.setattr(head, "_CHUNK_LOGITS", {"cpu": 50 * 257, "cuda": 100 * 257})
    monkeypatch.setattr(zoo.Muon, "orthogonalise", lambda *args, dtype: seen.add(dtype) or orthogonalise(*args, dtype))
    monkeypatch.setattr(head.Head, "_chunk_rows", lambda *args: seen.add(rows := chunk_rows(*args)) or rows)
    plan(f"--config=tiny.yaml {FSDP2} --trainer.accelerator={accelerator}")
    assert seen == {dtype, 50 if accelerator == "cpu" else 100}
