"""How the benchmarks take times and memory."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median


def median_seconds(jobs: list[Callable[[], object]], rounds: int) -> list[float]:
    """Each job's median time. The jobs take turns, so that a drift in the machine's speed hits all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, record in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            record.append(time.perf_counter() - start)
    return [median(record) for record in times]


def python(*arguments: object) -> tuple[float, str]:
    """The seconds that a whole Python process takes, and what it prints."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return time.perf_counter() - start, output


def peak_bytes() -> int:
    """This process's peak resident memory, on Linux. `getrusage` would include the peak of its parent."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])
