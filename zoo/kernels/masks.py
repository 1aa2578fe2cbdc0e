"""Which keys a query sees, as small rules over where the two stand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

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
