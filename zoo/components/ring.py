"""One layer's latest keys and values, in buffers of a fixed shape."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.masks import Places


class Ring:
    """Keeps the token at position p in place p % size, where it replaces the oldest. Padding is never stored.

    A place's position follows from the latest one, so a ring holds nothing but its two buffers.
    """

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values  # (B, heads, size, head_dim)

    @staticmethod
    def empty(k: Tensor, v: Tensor, size: int) -> Ring:
        """Filled with zeros, since even a masked NaN would spread."""
        return Ring(*(part.new_zeros(*part.shape[:2], size, part.size(3)) for part in (k, v)))

    @property
    def size(self) -> int:
        return self.keys.size(2)

    def resized(self, size: int) -> Ring:
        """A copy. The size may differ only while the text is shorter than both sizes."""
        return Ring(*(F.pad(part, (0, 0, 0, size - self.size)) for part in (self.keys, self.values)))

    def step(self, k: Tensor, v: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Places]:
        """Store one token of each row, at `position`, (B or 1, 1). Returns the whole buffers and their places."""
        rows, place = torch.arange(len(k), device=k.device), position[:, 0] % self.size
        self.keys[rows, :, place], self.values[rows, :, place] = k[:, :, 0], v[:, :, 0]
        held = position - self._ages(position)
        return self.keys, self.values, Places(held, held, real=held >= 0)

    def read(self, n_seen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The latest `count` keys, values and positions of rows of `n_seen` tokens, the oldest first.

        The positions are negative where a row has fewer tokens than that.
        """
        positions = n_seen + torch.arange(-count, 0, device=n_seen.device)
        places = positions % self.size
        return _take(self.keys, places), _take(self.values, places), positions

    def write(self, k: Tensor, v: Tensor, real: Tensor | None, n_seen: Tensor) -> None:
        """Store the real ones of any number of tokens, with which the rows reach `n_seen` tokens, (B or 1, 1)."""
        real = k.new_ones(1, k.size(2), dtype=torch.bool) if real is None else real
        counts = real.cumsum(1)
        wanted = counts[:, -1:] - self._ages(n_seen - 1)  # which real token belongs in each place, counting from 1
        sources, is_new = torch.searchsorted(counts, wanted), (wanted > 0)[:, None, :, None]
        self.keys = torch.where(is_new, _take(k, sources), self.keys)
        self.values = torch.where(is_new, _take(v, sources), self.values)

    def _ages(self, latest: Tensor) -> Tensor:
        """How many tokens before the one at position `latest` each place was written, (B or 1, size)."""
        ages = latest % self.size - torch.arange(self.size, device=latest.device)
        return torch.where(ages < 0, ages + self.size, ages)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """From each row of (B, heads, T, head_dim), the tokens at that row's `index`, (B or 1, n)."""
    return x.gather(2, index[:, None, :, None].expand(len(x), x.size(1), -1, x.size(3)))
