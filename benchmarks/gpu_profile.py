"""Where one step of `gpt2_124m.yaml` spends its time: python -m benchmarks.gpu_profile [flags of zoo fit]"""

import sys
import tempfile
from typing import Any

import torch
from lightning import Callback, Trainer

from benchmarks.gpu import VARIANTS, job_for


class ProfileThirdStep(Callback):
    def __init__(self) -> None:
        self.profile = torch.profiler.profile()

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        if index == 2 * trainer.accumulate_grad_batches:
            self.profile.start()
        if index == 3 * trainer.accumulate_grad_batches:
            self.profile.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = job_for([*next(iter(VARIANTS.values())), "--trainer.max_steps=4", *sys.argv[1:]], folder)
        job.trainer.callbacks.append(profiler := ProfileThirdStep())
        job.train()
    side = "device" if torch.cuda.is_available() else "cpu"
    print(profiler.profile.key_averages().table(f"self_{side}_time_total", row_limit=50, max_name_column_width=90))
