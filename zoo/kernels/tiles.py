"""Cuts a mask into tiles: runs of queries, each with the range of keys that they can see."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.masks import Mask, Places

# A small tile computes fewer scores that are then masked, and a large one multiplies faster.
SMALL_TILE, LARGE_TILE = 96, 256
NARROW_WINDOW = 512  # up to which the small tile is the faster


class Tile(NamedTuple):
    queries: tuple[slice, slice, slice]  # an index into (B, heads, n_queries, ...)
    keys: tuple[slice, slice, slice]
    bias: Tensor  # 0 where a query sees a key, and minus infinity elsewhere


def tiles(mask: Mask, dtype: torch.dtype) -> Iterator[Tile]:
    """Tiles that hold each query once. Each row has its own if it has its own documents."""
    everything = slice(None)
    if mask.keys.document is None or len(mask.keys.document) == 1:
        yield from _tiles_of_rows(mask, everything, dtype)
        return
    for row in range(len(mask.keys.document)):
        rows = slice(row, row + 1)
        yield from _tiles_of_rows(mask.part(rows, everything, everything), rows, dtype)


def _tiles_of_rows(mask: Mask, rows: slice, dtype: torch.dtype) -> Iterator[Tile]:
    everything = slice(None)
    start, end = mask.reach()
    starts, ends, runs = start.amin(0).tolist(), end.amax(0).tolist(), _runs(mask.keys)
    ranges = [(queries, slice(min(starts[queries]), max(ends[queries]))) for queries in _query_ranges(mask)]
    most_queries, most_keys = (max(map(_length, side)) for side in zip(*ranges, strict=True))
    band = _band(most_queries, most_keys, mask.window, dtype)
    for queries, keys in ranges:
        if runs[keys.start] == runs[keys.stop - 1]:
            bias = band[-_length(queries) :, -_length(keys) :]
        else:
            bias = torch.where(mask.part(everything, queries, keys).dense(), 0.0, -torch.inf).to(dtype)
        yield Tile((rows, everything, queries), (rows, everything, keys), bias)


def _length(tokens: slice) -> int:
    return tokens.stop - tokens.start


def _query_ranges(mask: Mask) -> Iterator[slice]:
    """A tile ends where a document does, if it can, since the next document needs none of its keys."""
    size = SMALL_TILE if mask.window is not None and mask.window <= NARROW_WINDOW else LARGE_TILE
    n_queries, documents = mask.queries.slot.size(1), mask.queries.document
    borders = [0, *([] if documents is None else (documents[0].diff().nonzero()[:, 0] + 1).tolist()), n_queries]
    start = 0
    while start < n_queries:
        border = borders[bisect_right(borders, start + size) - 1]
        end = border if border > start else start + size
        yield slice(start, end)
        start = end


def _runs(keys: Places) -> list[int]:
    """For each key, the number of its run: a stretch in which real tokens of one document follow one another."""
    follows = (keys.slot.diff() == 1) & (keys.position.diff() == 1)
    if keys.real is not None:
        follows = follows & keys.real[:, 1:] & keys.real[:, :-1]
    if keys.document is not None:
        follows = follows & (keys.document.diff() == 0)
    return F.pad(~follows.all(0), (1, 0)).cumsum(0).tolist()


def _band(n_queries: int, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """The bias within one run whose last tokens are the queries. A slice of it spares a tile the mask's rules."""
    hidden = torch.full((n_queries, n_keys), -torch.inf, dtype=dtype)
    n_earlier = n_keys - n_queries
    future = hidden.triu(n_earlier + 1)
    return future if window is None else future + hidden.tril(n_earlier - window)
