"""A run goes on with the date that its chat template wrote when it began."""

from datetime import date
from pathlib import Path

import pytest

import zoo
from tests.data.tokenizer_kinds import PLAIN, save_model, write_chats
from tests.helpers import assert_identical, callback, metrics

TUNE = ["fit", "--config=finetune.yaml", "--model.pretrained=source", "--data.global_batch_size=2"]
TUNE += ["--trainer.val_check_interval=2"]


def today_is(monkeypatch, day):
    monkeypatch.setattr("zoo.data.chat_template.date", type("date", (date,), {"today": lambda: day}))


@pytest.mark.slow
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
