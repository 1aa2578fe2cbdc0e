"""Running jobs side by side, without paying for the imports each time.

One server process does the imports and nothing else. Each job runs in a fresh fork of it, so no job can leave
anything behind for the next.

`concurrent.futures.ProcessPoolExecutor` cannot do three things that are needed here. It cannot send a signal to the
running jobs, so that they save. It does not say which job's worker died, but fails all jobs with one error. And it has
no fixed slots, by which each running job gets a GPU of its own.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

import torch

from zoo.errors import STOP_SIGNALS, Interrupted, ZooError
from zoo.hardware import is_out_of_memory

J = TypeVar("J")
R = TypeVar("R")

_CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()  # on Windows, each job imports for itself
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
_SECONDS_TO_SAVE = 30  # for a job whose command was killed


def preload(*modules: str) -> None:
    """Start the server, which imports these in the background. Call this before the first job."""
    if _CAN_FORK:
        _CONTEXT.set_forkserver_preload(["zoo.lab.worker_server", __name__, *modules])
        # The server inherits this, so Ctrl-C does not break its imports.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        forkserver.ensure_running()
        signal.signal(signal.SIGINT, handler)


@dataclass(frozen=True)
class Workers:
    """A pool that runs each job in a new process.

    Args:
        count: How many jobs run at once.
        threads: Torch's threads in each.
        gpus: Entries of CUDA_VISIBLE_DEVICES, of which each job sees one. With none, a job sees what we see.
    """

    count: int
    threads: int
    gpus: tuple[str, ...] = ()

    @classmethod
    def sharing(cls, count: int, gpus: bool = False) -> Self:
        """So many workers, among which this process's threads, and perhaps its GPUs, are shared out."""
        names = [str(index) for index in range(torch.cuda.device_count() if gpus else 0)]
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            names = visible.split(",")[: len(names)]
        return cls(count, max(1, torch.get_num_threads() // count), tuple(names))

    def map(
        self, function: Callable[[J], R], jobs: Sequence[J], on_result: Callable[[J, R], None] | None = None
    ) -> list[R]:
        """`function(job)` for each job, in order. The function, the jobs and the results must pickle.

        What a job prints is dropped. If one fails, a ZooError names it by `str(job)`; on a signal, Interrupted is
        raised. Either way the running jobs first get SIGTERM and the time to save, as they do if we are killed.
        """
        waiting, results = deque(range(len(jobs))), dict[int, R]()
        running: dict[Connection, tuple[multiprocessing.Process, int, int]] = {}  # with the job's number and its slot
        with _deferred_stops() as stops:
            try:
                while (waiting or running) and not stops:
                    if waiting and (free := set(range(self.count)) - {slot for _, _, slot in running.values()}):
                        number, slot = waiting.popleft(), min(free)
                        pipe, process = self._start(function, jobs[number], slot)
                        running[pipe] = process, number, slot
                        continue
                    for pipe in wait(running, timeout=0.1):  # type: ignore[assignment]
                        process, number, _ = running.pop(pipe)
                        results[number] = _receive(pipe, process, str(jobs[number]))
                        if on_result:
                            on_result(jobs[number], results[number])
            finally:
                _stop({pipe: process for pipe, (process, _, _) in running.items()})
        return [results[number] for number in range(len(jobs))]

    def _start(self, function: Callable[[J], R], job: J, slot: int) -> tuple[Connection, multiprocessing.Process]:
        environment = dict(os.environ)
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)]
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_work, args=(function, job, environment, self.threads, theirs))
        with theirs:
            process.start()
        return ours, process


@contextmanager
def _deferred_stops() -> Iterator[list[int]]:
    """Collect the signals that would end this process, and act on the first only at the end."""
    stops: list[int] = []
    watched = [number for number in STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
    handlers = {number: signal.signal(number, lambda received, _: stops.append(received)) for number in watched}
    try:
        yield stops
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if stops:
            raise _interrupted(stops[0])


def _interrupted(number: int) -> Interrupted:
    return Interrupted(number, "Stopped. The same command goes on from here.")


def _receive(pipe: Connection, process: multiprocessing.Process, name: str) -> Any:
    try:
        kind, value = pipe.recv()
    except (EOFError, OSError):
        kind, value = "crash", None
    pipe.close()
    process.join()
    if kind == "crash":
        status = process.exitcode or 0
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise ZooError(f"{name}: its worker {cause}. The same command goes on from here.")
    if kind == "signal":
        raise _interrupted(value)
    if kind == "error":
        raise ZooError(f"{name}: {value}")
    return value


def _stop(running: dict[Connection, multiprocessing.Process]) -> None:
    for process in running.values():
        process.terminate()  # not SIGINT: the terminal has sent one already, and a second would skip the save
    for pipe, process in running.items():
        with suppress(ZooError, Interrupted):
            _receive(pipe, process, "")


def _work(function: Callable[[J], R], job: J, environment: dict[str, str], threads: int, pipe: Connection) -> None:
    """Run one job in the worker, and send back its result or its error."""
    gc.freeze()  # collecting would touch, and so copy, all that the server imported
    gc.enable()  # worker_server.py turned it off
    multiprocessing.set_start_method(None, force=True)  # a DataLoader starts its workers as it would in `zoo fit`
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    reply: tuple[str, Any]
    try:
        reply = "result", function(job)
    except Interrupted as stop:
        reply = "signal", stop.status - 128
    except (ZooError, OSError) as error:
        reply = "error", str(error)
    except Exception as error:
        advice = "Out of memory. Use fewer workers, or a smaller model, batch or context."
        reply = "error", advice if is_out_of_memory(error) else traceback.format_exc().strip()
    with suppress(BrokenPipeError):
        pipe.send(reply)


def _end_with_parent() -> None:
    """A killed parent sends no signal, but its end of a pipe closes."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_SAVE)
    os._exit(1)
