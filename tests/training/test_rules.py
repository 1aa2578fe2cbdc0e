"""A run goes on under the rules that it began with."""

import json
from datetime import date
from pathlib import Path

import pytest
import torch

import zoo
from tests.data.tokenizer_kinds import PLAIN, save_model, write_chats, write_rows
from tests.helpers import assert_identical, callback, metrics, saved
from zoo.data.tokenizers import LibraryTokenizer
from zoo.training.experiment import RULES

TUNE = ["fit", "--config=finetune.yaml", "--model.pretrained=source", "--data.global_batch_size=2"]
TUNE += ["--trainer.val_check_interval=2"]


def today_is(monkeypatch, day):
    monkeypatch.setattr("zoo.data.chat_template.date", type("date", (date,), {"today": lambda: day}))


def test_a_run_keeps_its_date(zoo_command, monkeypatch):
    save_model(template="{{ strftime_now('%d %B') }}" + PLAIN)
    command = [*TUNE, "--data.path", write_chats(), "--data.seq_len=64", "--trainer.max_steps=4"]
    today_is(monkeypatch, date(2030, 5, 31))
    zoo_command(*command, "--trainer.default_root_dir=whole")
    zoo_command(*command, *callback("Crash", after=3), status=1)
    today_is(monkeypatch, date(2030, 9, 1))
    assert "Resuming at step 2" in zoo_command(*command)
    [folder] = Path("runs").iterdir()
    assert_identical("whole", folder)
    assert zoo.load(folder)[1].settings.date == "2030-05-31"
    zoo_command(*command, "--trainer.default_root_dir=later")
    assert metrics("later")[0]["val_loss"] != metrics("whole")[0]["val_loss"]


@pytest.mark.parametrize("kind", ["byte-level", "unigram"])
def test_a_released_run_goes_on_without_start_tokens(kind, zoo_command, monkeypatch):
    save_model(kind=kind)
    path = write_rows("a.jsonl", [{"text": "the</s>"}] * 60)
    length = ["--trainer.max_steps=-1", "--trainer.max_epochs=1"]  # start tokens would make the epoch longer
    command = [*TUNE, "--data.path", path, "--data.seq_len=16", *length]
    with monkeypatch.context() as patch:  # as the release read a tokenizer
        opened = LibraryTokenizer.open
        patch.setattr(LibraryTokenizer, "open", lambda *args, **options: opened(*args, **options).as_version_1())
        zoo_command(*command, "--trainer.default_root_dir=whole")
        zoo_command(*command, *callback("Crash", after=3), status=1)
    [folder] = Path("runs").iterdir()
    for name in ("last", "best"):
        checkpoint = saved(folder, name)
        del checkpoint["run"]["identity"][RULES], checkpoint["run"]["data_rules"]
        torch.save(checkpoint, folder / f"checkpoints/{name}.ckpt")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"identity": checkpoint["run"]["identity"]}))

    output = zoo_command(*command)
    assert "Resuming at step 2" in output and "no start token" in output
    assert_identical("whole", folder)
    assert "already finished" in zoo_command(*command)
    assert "no start token" not in zoo_command(*command, "--trainer.default_root_dir=new")
    assert metrics("new")[0]["val_loss"] != metrics("whole")[0]["val_loss"]
