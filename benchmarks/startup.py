"""The light commands, as whole processes, against `import torch`."""

import tempfile
from functools import partial

from benchmarks.table import Row, show
from benchmarks.timing import median_seconds, python

ROUNDS = 7


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as run:
        flags = ["--trainer.max_steps=1", "--trainer.limit_val_batches=1", f"--trainer.default_root_dir={run}"]
        python("-m", "zoo", "fit", "--config=tiny_gpt.yaml", *flags)
        commands = [["--help"], ["list"], ["generate", run, "--max_new_tokens=1"]]
        jobs = [partial(python, "-c", "import torch"), *(partial(python, "-m", "zoo", *words) for words in commands)]
        plain, *times = median_seconds(jobs, ROUNDS)
    return [
        Row(f"Start-up: `zoo {words[0]}`", f"{seconds:.2f} s", f"{plain:.2f} s", f"{seconds / plain:.2f}")
        for words, seconds in zip(commands, times, strict=True)
    ]


if __name__ == "__main__":
    show(measure())
