"""A cache for compiled decoding, in which no shape or Python number changes from one token to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.kernels.masks import Places

ROOM = 128  # tokens by which the buffers grow; attention reads them whole, so they stay close to the text's length

T = TypeVar("T")


class FixedCache(KVCache):
    """Goes on from a copy of a filled `KVCache`, one token of each row at a time. Call `move_on` after each."""

    start: Tensor  # the next position of each row, (B, 1)

    def __init__(self, filled: KVCache, device: torch.device) -> None:
        super().__init__(capacity=(filled.length // ROOM + 1) * ROOM)
        self.length, self._windows = filled.length, filled._windows
        self.start = filled.n_seen(device).expand(filled._batch, 1).clone(memory_format=torch.contiguous_format)
        self._layers = [filled.as_ring(layer, size) for layer, size in enumerate(self._sizes())]
        self._states = [state.clone() for state in filled._states]
        self._next_ring, self._next_state = _circle(self._layers), _circle(self._states)

    @property
    def buffers(self) -> list[Tensor]:
        """All keys and values. Their third dimension is the one that grows."""
        return [buffer for ring in self._layers for buffer in (ring.keys, ring.values)]

    def move_on(self) -> None:
        self.start += 1
        self.length += 1

    def grow(self) -> None:
        self.capacity += ROOM
        self._layers = [ring.resized(size) for ring, size in zip(self._layers, self._sizes(), strict=True)]
        self._next_ring = _circle(self._layers)

    def advance(self, batch: int, length: int, real: Tensor | None) -> tuple[Tensor, None]:
        return self.start, None

    def keys_for(self, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor, Places]:
        link = self._next_ring
        self._next_ring = link.following
        return link.item.step(k, v, self.start)

    def state(self, initial: Callable[[], Tensor]) -> Tensor:
        link = self._next_state
        self._next_state = link.following
        return link.item

    def _sizes(self) -> list[int]:
        return [min(window or self.capacity, self.capacity) for window in self._windows]


class _Link(Generic[T]):
    """The compiler would build each layer anew for its index in a list. In a circle, every layer reads "the next"."""

    item: T
    following: _Link[T]


def _circle(items: list[T]) -> _Link[T]:
    links: list[_Link[T]] = [_Link() for _ in items]
    for link, item, following in zip(links, items, links[1:] + links[:1], strict=True):
        link.item, link.following = item, following
    return links[0] if links else _Link()
