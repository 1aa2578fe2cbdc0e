"""Which tokens make up a batch. A batch is a function of the seed and its number, so there is no state to save."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable

import numpy as np
import torch

from zoo.batch import IGNORE, Batch
from zoo.data.store_files import Ids
from zoo.hashing import mix


def training_starts(numbers: Iterable[int], n_windows: int, seq_len: int, seed: int) -> list[int]:
    """Where a run's sequences with these numbers start. Every epoch visits each window once, in an order of its own."""
    places = (divmod(number, n_windows) for number in numbers)
    return [shuffled(index, n_windows, mix(seed, epoch)) * seq_len for epoch, index in places]


def shuffled(index: int, size: int, key: int) -> int:
    """Item `index` of a random permutation of range(size), in constant memory.

    A Feistel network permutes the numbers below a power of four; applying it until the result is below `size`
    permutes range(size).
    """
    bits = max(1, math.ceil((size - 1).bit_length() / 2))
    while True:
        left, right = divmod(index, 1 << bits)
        for round_number in range(4):
            left, right = right, left ^ (mix(key, round_number, right) % (1 << bits))
        index = left << bits | right
        if index < size:
            return index


def gather(tokens: Ids, starts: list[int], seq_len: int, separator: int | None) -> Batch:
    """The windows at `starts`. What lies past the end of `tokens` is not scored. `separator` ends a document."""
    rows = np.full((len(starts), seq_len + 1), IGNORE, np.int64)
    for row, start in zip(rows, starts, strict=True):
        window = tokens[start : start + seq_len + 1]
        row[: len(window)] = window
    inputs, targets = torch.from_numpy(rows[:, :-1].clip(min=0)), torch.from_numpy(rows[:, 1:].copy())
    # A separator opens the next document, so that the model learns how documents begin.
    return Batch(inputs, targets, None if separator is None else (inputs == separator).cumsum(1))


def pack(numbers: np.ndarray, lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Put each item into the fullest window that has room. A fixed shuffle keeps a file's neighbours apart."""
    windows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, window), sorted
    shortest = lengths.min(initial=capacity)
    for number in sorted(numbers.tolist(), key=mix):
        length = int(lengths[number])
        at = bisect_left(rooms, (length, 0))
        room, window = rooms.pop(at) if at < len(rooms) else (capacity, len(windows))
        if window == len(windows):
            windows.append([])
        windows[window].append(number)
        if room - length >= shortest:
            insort(rooms, (room - length, window))
    return windows
