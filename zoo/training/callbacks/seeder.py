"""Randomness that needs no saving."""

import random
from typing import Any

import numpy as np
import torch
from lightning import Trainer

from zoo.data.sampler import mix
from zoo.training.internals import LeanCallback


class Seeder(LeanCallback):
    """Seeds torch, Python and numpy for each micro-batch, from the seed, the step, the micro-step and the rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        micro_step = index % trainer.accumulate_grad_batches
        seed = mix(self.seed, trainer.global_step, micro_step, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if (device := trainer.strategy.root_device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
