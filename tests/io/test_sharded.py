"""A checkpoint as a folder: it gives back what was saved, and no fault on the way loses the one before."""

import errno
import itertools
import json
import os
import random
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import zoo
from tests.helpers import ROOT, Observer, assert_identical, callback, saved
from zoo.deferred import in_memory
from zoo.errors import DamagedCheckpoint, ZooError
from zoo.io import checkpoint, sharded

SHARDED = ["--trainer.strategy=FSDP2Strategy", "--trainer.strategy.sharded_checkpoints=true", "--trainer.devices=1"]
LAST, PREVIOUS = Path("last.ckpt"), Path("previous.ckpt")


@pytest.fixture(autouse=True)
def no_traces_of_a_launch(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def write(contents, *paths, keep_old_as=None):
    sharded.Staged(contents, 0).write(list(paths), keep_old_as, lambda value: [value])


def test_plain_values_and_tensors_come_back_and_nothing_is_pickled():
    tied = torch.randn(3, 4).T
    plain = {"a": (1, 2.5, None), 0: {"0": [float("inf"), b"\xff"], 0: {3}}, "milestones": Counter([3, 3]), "dict": "x"}
    tensors = {0: tied, "0": torch.tensor(7), "again": tied, "half": torch.ones(2).bfloat16(), "none": torch.ones(0, 2)}
    write({"plain": plain, "tensors": tensors, "dtype": torch.bfloat16}, LAST)
    back = sharded.read(LAST)
    assert back["plain"] == plain and type(back["plain"]["milestones"]) is Counter and back["dtype"] is torch.bfloat16
    torch.testing.assert_close(list(back["tensors"].values()), list(tensors.values()), rtol=0, atol=0)
    [index, file] = sorted(LAST.iterdir())
    assert json.loads(index.read_text())["format"] == 1 and len(load_file(file)) == 4
    with pytest.raises(ZooError, match="callbacks/mine: it is a range"):
        write({"callbacks": {"mine": range(3)}}, LAST)


def test_any_changed_byte_or_lost_file_is_found():
    write({"step": 5, "weights": torch.randn(50)}, LAST)
    for file in LAST.iterdir():
        whole = file.read_bytes()
        for place in random.Random(0).sample(range(len(whole)), 40):
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            with pytest.raises(DamagedCheckpoint):
                checkpoint.verify(LAST)
        for spoil in (lambda file, whole=whole: file.write_bytes(whole[:-1]), Path.unlink):
            spoil(file)
            with pytest.raises(DamagedCheckpoint):
                sharded.read(LAST)
        file.write_bytes(whole)
        checkpoint.verify(LAST)


@pytest.mark.parametrize("kinds", list(itertools.product(["file", "folder"], repeat=2)), ids=str)
def test_a_kill_between_any_two_renames_leaves_the_old_checkpoint_or_the_new(kinds, monkeypatch):
    def save(kind, step, path, keep_old_as=None):
        if kind == "file":
            checkpoint.write({"step": step}, path, keep_old_as)
        else:
            write({"step": step}, path, keep_old_as=keep_old_as)

    def newest(run):
        path = checkpoint.candidates(run)[0]
        checkpoint.verify(path)
        return (sharded.read(path) if path.is_dir() else torch.load(path))["step"]

    def noting(rename):
        def run(source, target):
            rename(source, target)
            moments.append(shutil.copytree("run", f"moment-{len(moments)}"))

        return run

    old, new = kinds
    last, previous, moments = Path("run/checkpoints") / LAST, Path("run/checkpoints") / PREVIOUS, []
    save(old, 1, previous), save(old, 2, last)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, noting(getattr(os, name)))
        save(new, 3, last, previous)
    assert [newest(Path(moment)) for moment in moments] == [2] * (len(moments) - 1) + [3]
    for folder in (Path(moment, "checkpoints") for moment in moments):  # the next save clears what a kill has left
        save(new, 4, folder / LAST, folder / PREVIOUS)
        assert {path.name for path in folder.iterdir() if "previous" not in path.name} == {"last.ckpt"}


@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_a_message_and_loses_one_interval(fit, monkeypatch):
    fit("whole", *SHARDED)
    calls, write_file = itertools.count(), sharded.write_file

    def filling(path, *args):
        if next(calls) == 1:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_file(path, *args)

    monkeypatch.setattr(sharded, "write_file", filling)
    assert "Could not write run/checkpoints/last.ckpt: No space left" in fit("run", *SHARDED, status=1)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert json.loads(Path("run/run.json").read_text())["step"] == 4
    assert "Resuming at step 4" in fit("run", *SHARDED)
    assert_identical("whole", "run")


@pytest.mark.slow
def test_one_process_that_resumes_from_shards_no_longer_needs_their_files(zoo_command):
    flags = [f"--plugin={ROOT / 'examples/own_module.py'}", "--trainer.accelerator=cpu", "--save_every_steps=1"]
    flags += ["--model=own_module.Classifier", "--data=own_module.Majority", "--trainer.default_root_dir=run"]
    zoo_command("fit", *flags, *SHARDED, "--trainer.max_steps=1")
    sharded._parse_index.cache_clear()
    assert "Resuming at step 1" in zoo_command("fit", *flags, "--trainer.max_steps=4")
    assert sharded._parse_index.cache_info().misses == 1


DISK_IS_FREE = threading.Event()


class FreesTheDisk(Observer):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7:
            assert not Path("run/checkpoints/last.ckpt").exists()
            DISK_IS_FREE.set()


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(fit, monkeypatch):
    def slowly(*args, write_file=sharded.write_file):
        assert DISK_IS_FREE.wait(120)
        return write_file(*args)

    fit("plain", "--trainer.strategy=fsdp2", "--keep_every_steps=4")
    monkeypatch.setattr(sharded, "write_file", slowly)
    fit("run", *SHARDED, "--keep_every_steps=4", "--trainer.callbacks=tests.io.test_sharded.FreesTheDisk")
    ours, theirs = saved("run", "step-4"), saved("plain", "step-4")
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(*(one["optimizer_states"][0]["state"] for one in (ours, theirs)), rtol=0, atol=0)


@pytest.mark.slow
def test_a_signal_waits_for_the_save_and_every_command_takes_the_folder(fit, zoo_command):
    assert "Saved at step 5" in fit("run", *SHARDED, *callback("Signal", after=5), status=143)
    assert saved("run")["global_step"] == 5
    last = "run/checkpoints/last.ckpt"
    zoo_command("generate", last, "--prompt=a")
    zoo_command("export", "run", "exported")
    zoo.consolidate(last, "one.ckpt")
    zoo.consolidate("run", "newest.ckpt")
    for source in ("exported", "one.ckpt", "newest.ckpt"):
        torch.testing.assert_close(*(zoo.load(one)[0].embedding.weight for one in (last, source)), rtol=0, atol=0)
    assert "unfinished" in zoo_command("runs", "run")
    tuning = ["--model.lora.rank=2", "--data.path=corpus.txt", "--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    zoo_command("fit", "--model.pretrained=run", *tuning, "--trainer.default_root_dir=lora")

    lazy = sharded.read(Path(last))["state_dict"]["net.embedding.weight"]
    fit("run")
    assert Path(last).is_file()
    zoo.load("lora")
    with pytest.raises(ZooError, match="was replaced while it was read"):
        in_memory(lazy)
