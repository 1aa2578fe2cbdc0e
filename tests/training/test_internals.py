"""What we assume of Lightning's private names."""

import csv
from pathlib import Path

from lightning import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger

import zoo
from zoo.training import LanguageModel, TextData, internals
from zoo.training.messages import quiet
from zoo.training.trainer import make_trainer


class SkipsAhead(Callback):
    def __init__(self):
        self.events = []

    def on_fit_start(self, trainer, model):
        internals.skip_to_step(trainer, 3)

    def on_train_batch_end(self, trainer, *_):
        self.events.append(trainer.global_step)

    def on_validation_end(self, trainer, model):
        self.events.append("validation")


def test_skipping_moves_the_step_the_validations_and_the_loggers_step(corpus):
    watcher, logger = SkipsAhead(), CSVLogger("logs")
    options = {"max_steps": 6, "val_check_interval": 4, "log_every_n_steps": 5, "num_sanity_val_steps": 0}
    with quiet():
        trainer = make_trainer(options | {"accelerator": "cpu", "callbacks": watcher, "logger": logger})
        trainer.fit(LanguageModel(zoo.GPT(257, 8, 2, 1, 8)), TextData(corpus, micro_batch_size=8))
    assert watcher.events == [3, 4, "validation", 4, 5, 5, 6, "validation"]
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["train_loss"]] == ["4"]  # Lightning counts from 0
    assert [internals.is_logging_step(trainer, step) for step in (4, 5)] == [False, True]


def test_the_attribute_that_we_speed_up_is_still_the_one_that_lightning_sets():
    assert "_current_fx_name" in vars(LightningModule()).keys() & vars(internals.QuickModule()).keys()
