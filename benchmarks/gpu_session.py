"""Everything that needs a GPU, in under ten minutes: python -m benchmarks.gpu_session FOLDER

Each job has a share of the time, and passes on what it leaves. Its output is saved as it comes, so a job that runs out
of time keeps what it has printed.
"""

import subprocess
import sys
import time
from pathlib import Path

import torch

JOBS = {  # a file's name -> its seconds, and Python's arguments
    "training": (200, "-m benchmarks.gpu"),
    "profile": (60, "-m benchmarks.gpu_profile"),
    "tests": (170, "-m pytest -m gpu -n 8 -v"),
    "long_context": (60, "-m benchmarks.gpu_window"),
    "decoding": (90, "-m benchmarks.compiled_decode"),
}


def run_all(folder: Path, jobs: dict[str, tuple[int, str]]) -> bool:
    """Returns whether every job succeeded."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic(), {}
    for name, (seconds, arguments) in jobs.items():
        deadline += seconds
        with (folder / f"{name}.txt").open("w") as file:
            command = [sys.executable, "-u", *arguments.split()]
            try:
                done = subprocess.run(
                    command, stdout=file, stderr=file, timeout=deadline - time.monotonic(), check=False
                )
                outcomes[name] = "failed" if done.returncode else "done"
            except subprocess.TimeoutExpired:
                outcomes[name] = "ran out of time"
        print(f"{folder / name}.txt: {outcomes[name]}", flush=True)
    return set(outcomes.values()) == {"done"}


if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit("This needs a CUDA device, and a folder for the results: python -m benchmarks.gpu_session FOLDER")
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    commit = subprocess.getoutput("git describe --always --dirty")
    (out / "machine.txt").write_text(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, commit {commit}\n")
    sys.exit(not run_all(out, JOBS))
