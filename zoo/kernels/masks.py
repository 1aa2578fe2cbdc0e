"""Which keys a query sees, as small rules over where the two stand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Places(NamedTuple):
    """Where some tokens stand. Each field is (B, n), or (1, n) if all rows are alike."""

    slot: Tensor  # counts every token of the input, padding too; negative in a prefix
    position: Tensor  # counts the real tokens of a document; negative in a prefix
    real: Tensor | None = None  # false on padding
    document: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Places:
        real = None if self.real is None else function(self.real)
        document = None if self.document is None else function(self.document)
        return Places(function(self.slot), function(self.position), real, document)


def causal(query: Places, key: Places) -> Tensor:
    return key.slot <= query.slot


def in_window(query: Places, key: Places, window: int) -> Tensor:
    """A window counts positions, so padding takes up no room in it."""
    return key.position > query.position - window


def same_document(query: Places, key: Places) -> Tensor:
    """A prefix belongs to every document."""
    return (key.document == query.document) | (key.slot < 0)


def not_padding(query: Places, key: Places) -> Tensor:
    """Padding sees itself, since a query with no key at all can give NaN."""
    assert key.real is not None
    return key.real | (key.slot == query.slot)


def sees(query: Places, key: Places, window: int | None) -> Tensor:
    """All the rules that apply, elementwise over places that broadcast."""
    visible = causal(query, key)
    if window is not None:
        visible = visible & in_window(query, key, window)
    if key.document is not None:
        visible = visible & same_document(query, key)
    if key.real is not None:
        visible = visible & not_padding(query, key)
    return visible


class Mask(NamedTuple):
    """Describes a mask in memory that grows with the number of tokens, and not with its square.

    The keys may come in any order. One whose slot lies beyond the last query's is seen by none.
    """

    queries: Places
    keys: Places
    window: int | None = None

    def dense(self) -> Tensor:
        """True where a query sees a key, (B or 1, 1, n_queries, n_keys)."""
        queries = self.queries.map(lambda field: field[:, None, :, None])
        keys = self.keys.map(lambda field: field[:, None, None, :])
        return sees(queries, keys, self.window)

    def part(self, rows: slice, queries: slice, keys: slice) -> Mask:
        def cut(places: Places, tokens: slice) -> Places:
            return places.map(lambda field: field[rows if len(field) > 1 else slice(None), tokens])

        return Mask(cut(self.queries, queries), cut(self.keys, keys), self.window)

    def reach(self) -> tuple[Tensor, Tensor]:
        """For each query, (B or 1, n_queries), the start and the end of a range of keys that holds all that it sees."""
        queries, keys = self.queries, self.keys
        lowest_from_here = keys.slot.flip(1).cummin(1).values.flip(1)
        end = _count_up_to(lowest_from_here, queries.slot)
        start = torch.zeros_like(end)
        if keys.document is not None:
            if keys.slot.size(1) > queries.slot.size(1):  # every document sees the prefix
                return start, end
            start = torch.searchsorted(keys.document, keys.document)
        if self.window is not None:  # adding its document's start makes a position count on through the row
            offset = 0 if keys.document is None else start
            highest_so_far = (keys.position + offset).cummax(1).values
            start = start.maximum(_count_up_to(highest_so_far, queries.position + offset - self.window))
        start, end = torch.broadcast_tensors(start, end)
        return start, end

    def reach_in_blocks(self, size: int) -> tuple[Tensor, Tensor]:
        """The same for each block of `size` queries, counted in blocks of `size` keys."""
        start, end = self.reach()
        missing = (0, -start.size(1) % size)
        start = F.pad(start, missing, value=self.keys.slot.size(1)).unflatten(1, (-1, size)).amin(2)
        end = F.pad(end, missing, value=0).unflatten(1, (-1, size)).amax(2)
        return start // size, (end + size - 1) // size


def _count_up_to(ascending: Tensor, limits: Tensor) -> Tensor:
    """In each row, how many of the ascending numbers are at most each limit."""
    rows = max(len(ascending), len(limits))
    ascending, limits = (x.expand(rows, -1).contiguous() for x in (ascending, limits))
    return torch.searchsorted(ascending, limits, right=True)
