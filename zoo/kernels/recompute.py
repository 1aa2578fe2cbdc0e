"""Activation checkpointing whose second pass draws the same random numbers, and does not wait for the device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_thread = threading.local()  # `reads`: in a first pass, the list that `read_once` fills; in a second, its iterator


def recomputed(function: Callable[..., Any], x: Tensor, *others: Any) -> Any:
    """`function(x, *others)`, which keeps only its arguments and runs again in the backward pass."""
    if x.is_cpu or torch.compiler.is_compiling():
        return checkpoint(function, x, *others, use_reentrant=False)
    # torch does not restore the generator of MPS, so dropout would drop other values (pytorch/pytorch#194478).
    mps_state = torch.mps.get_rng_state() if x.is_mps else None
    reads: list[list[int]] = []
    is_first_pass = True

    def one_pass(*arguments: Any) -> Any:
        with _using(reads if is_first_pass else iter(reads)), _mps_generator_at(None if is_first_pass else mps_state):
            return function(*arguments)

    result = checkpoint(one_pass, x, *others, use_reentrant=False)
    is_first_pass = False
    return result


def read_once(integers: Tensor) -> list[int]:
    """`integers.tolist()`. The second pass of `recomputed` gets what the first has read."""
    reads = None if torch.compiler.is_compiling() else getattr(_thread, "reads", None)
    if isinstance(reads, list):
        reads.append(integers.tolist())
        return reads[-1]
    earlier: list[int] = [] if reads is None else next(reads, [])
    return earlier or integers.tolist()


@contextmanager
def _using(reads: Any) -> Iterator[None]:
    outer, _thread.reads = getattr(_thread, "reads", None), reads
    try:
        yield
    finally:
        _thread.reads = outer


@contextmanager
def _mps_generator_at(state: Tensor | None) -> Iterator[None]:
    if state is None:
        yield
        return
    present = torch.mps.get_rng_state()
    torch.mps.set_rng_state(state)
    try:
        yield
    finally:
        torch.mps.set_rng_state(present)
