"""Randomness that needs no saving."""

from typing import Any

import torch
from lightning import Trainer

from zoo.hashing import mix
from zoo.seeding import seed_generators
from zoo.training.internals import LeanCallback


class Seeder(LeanCallback):
    """Seeds torch, Python and numpy for each micro-batch, from the seed, the step, the micro-step and the rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        micro_step = index % trainer.accumulate_grad_batches
        seed = mix(self.seed, trainer.global_step, micro_step, trainer.global_rank)
        seed_generators(seed)
        if (device := trainer.strategy.root_device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
