"""Kill one run again and again at random moments, and require the result of an undisturbed run, bit for bit.

python -m benchmarks.stress [--kills 50] [--devices 1 2] [--sharded] [--own_module]
"""

import argparse
import contextlib
import csv
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from zoo.io import checkpoint

GPT = """\
model:
  net: {d_model: 32, n_heads: 2, n_layers: 2, context_length: 32, dropout: 0.1}
data: {path: corpus.txt, global_batch_size: 8, micro_batch_size: 2}
"""
# A shuffling DataLoader. An epoch has 10 steps, and its last step and last batch are short.
OWN_MODULE = """\
model: {class_path: own_module.Classifier, init_args: {dropout: 0.1}}
data: {class_path: own_module.Majority, init_args: {n_examples: 375, batch_size: 8}}
trainer: {accumulate_grad_batches: 4}
"""


def survives(kills: int, devices: int, folder: Path, sharded: bool = False, own_module: bool = False) -> bool:
    folder.mkdir(parents=True)
    (folder / "stress.yaml").write_text(OWN_MODULE if own_module else GPT)
    shutil.copy(Path(__file__).parents[1] / "examples/own_module.py", folder)
    (folder / "corpus.txt").write_text(Path(__file__).read_text(encoding="utf-8"))  # an epoch is about 15 steps
    draw, outcomes = random.Random(devices), Counter[str]()

    def start(name: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "zoo", "fit", "--config=stress.yaml", "--save_every_steps=3"]
        command += ["--trainer.accelerator=cpu", "--trainer.val_check_interval=7", "--trainer.log_every_n_steps=1"]
        command += [f"--trainer.max_steps={10 * kills + 20}", f"--trainer.devices={devices}"]
        command += [f"--trainer.default_root_dir={name}"]
        command += ["--trainer.strategy=FSDP2Strategy", "--trainer.strategy.sharded_checkpoints=true"] * sharded
        single = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, cwd=folder, env=single, stdout=subprocess.DEVNULL, start_new_session=True)

    assert start("undisturbed").wait() == 0
    for kill in range(kills):
        number = draw.choice([signal.SIGKILL, signal.SIGTERM]) if kill else signal.SIGKILL
        process, log = start("killed"), folder / "killed" / "metrics.csv"
        _wait(process, lambda log=log, since=time.time(): log.exists() and log.stat().st_mtime > since)  # noqa: B008
        time.sleep(draw.uniform(0, 0.2))
        if kill % 2 == 0:
            _wait(process, lambda: _is_saving(folder))
        outcomes[number.name + " during a save" * _is_saving(folder)] += 1
        os.killpg(process.pid, number)
        assert process.wait() in (-number, 143), f"exit status {process.returncode} after {number.name}"
        with contextlib.suppress(ProcessLookupError):  # ranks that are still on their way out
            os.killpg(process.pid, signal.SIGKILL)
    assert start("killed").wait() == 0

    (weights, losses), (wanted_weights, wanted_losses) = _result(folder / "killed"), _result(folder / "undisturbed")
    same = losses == wanted_losses and all(torch.equal(weights[key], value) for key, value in wanted_weights.items())
    print(f"{devices} process(es), {dict(outcomes)}: {'bit-identical' if same else 'DIFFERENT'}, {len(losses)} rows")
    return same


def _is_saving(folder: Path) -> bool:
    """A leftover from an earlier kill is older than config.yaml, which every start rewrites."""
    try:
        start = (folder / "killed/config.yaml").stat().st_mtime
        return any(file.stat().st_mtime >= start for file in folder.glob("killed/checkpoints/.last.ckpt.*.partial"))
    except FileNotFoundError:
        return False


def _wait(process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    while not condition():
        assert process.poll() is None, f"the run ended by itself, with status {process.returncode}"
        time.sleep(0.001)


def _result(run: Path) -> tuple[dict[str, torch.Tensor], list[tuple[str, ...]]]:
    with (run / "metrics.csv").open() as file:
        losses = [(row["step"], row["train_loss"], row["val_loss"]) for row in csv.DictReader(file)]
    return checkpoint.read(run / "checkpoints/last.ckpt")["state_dict"], losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="per run")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2], help="one run for each count of processes")
    parser.add_argument("--sharded", action="store_true", help="under FSDP2, with checkpoints that each rank writes")
    parser.add_argument("--own_module", action="store_true", help="train examples/own_module.py in place of a GPT")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            survives(args.kills, count, Path(scratch, str(count)), args.sharded, args.own_module)
            for count in args.devices
        ]
    sys.exit(not all(results))
