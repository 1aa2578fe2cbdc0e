"""The keys, values and recurrent states of the tokens seen so far."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.ring import Ring
from zoo.errors import ZooError
from zoo.kernels.masks import Places


class KVCache:
    """Lets a model continue a sequence without reading it again. The caller owns it; a model keeps no state.

    Each layer's keys or state have buffers of their own, found by the order of the calls within one model call. A
    model may therefore apply a block twice, or attend twice in a block, with no bookkeeping. A layer with a window
    holds only that many tokens.

    Example:
        cache = KVCache(capacity=64)
        logits = net(prompt, cache=cache)
        logits = net(next_token, cache=cache)
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.start: int | Tensor = 0  # the slot of the current call's first token
        self._batch = 0
        self._real: Tensor | None = None
        self._layers: list[Ring] = []  # one as large as the capacity is filled slot by slot, with the padding
        self._windows: list[int | None] = []
        self._states: list[Tensor] = []
        self._calls = self._state_calls = 0

    @property
    def nbytes(self) -> int:
        """The memory that the keys, values and states take."""
        attention = sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers)
        return attention + sum(state.nbytes for state in self._states)

    def advance(self, batch: int, length: int, real: Tensor | None) -> tuple[int | Tensor, Tensor | None]:
        """Begin a model call on `length` more tokens. Returns their first slot, and which of all slots are real."""
        start = self.length
        if start + length > self.capacity:
            raise ZooError(f"{start + length} tokens do not fit a cache with a capacity of {self.capacity}.")
        if start and batch != self._batch:
            raise ZooError(f"The cache holds {self._batch} rows, but the input has {batch}.")
        if self._real is not None:
            self._real = F.pad(self._real, (0, length), value=True)
            if real is not None:
                self._real[:, start:] = real
        elif real is not None:
            self._real = F.pad(real, (start, 0), value=True)
        self.start, self.length, self._batch = start, start + length, batch
        self._calls = self._state_calls = 0
        return start, self._real

    def rewind(self, length: int) -> bool:
        """Forget all but the first `length` tokens, and say if that worked.

        A recurrent state cannot go back, nor can a window that has moved on.
        """
        has_dropped_tokens = any(layer.size < self.length for layer in self._layers)
        if length < self.length and (self._states or self._real is not None or has_dropped_tokens):
            return False
        self.length = min(length, self.length)
        return True

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this call's keys and values, (B, heads, T, head_dim), and return those of all tokens so far."""
        keys, values, places = self.keys_for(k, v)
        if places is not None:
            raise ZooError("A cache of fixed shape cannot return just the tokens so far. Use zoo.attend.")
        return keys, values

    def keys_for(self, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor, Places | None]:
        """Store this call's keys and values, (B, heads, T, head_dim), and return those that its queries may see.

        The places are None if these are all tokens so far, in order.
        """
        if self._calls == len(self._layers):
            self._layers.append(self._allocate(k, v, window))
            self._windows.append(window)
        layer = self._layers[self._calls]
        self._calls += 1
        if (layer.keys.dtype, layer.values.dtype) != (k.dtype, v.dtype):
            raise ZooError(
                f"The cache was filled in {layer.values.dtype}, not {v.dtype}. Use one precision for all calls."
            )
        if layer.size < self.capacity:
            return self._extend_window(layer, k, v)
        new = slice(self.length - k.size(2), self.length)
        layer.keys[:, :, new], layer.values[:, :, new] = k, v
        return layer.keys[:, :, : self.length], layer.values[:, :, : self.length], None

    def state(self, initial: Callable[[], Tensor]) -> Tensor:
        """The state that the previous model call left here, or at first a copy of `initial()`."""
        if self._state_calls == len(self._states):
            self._states.append(initial().clone())
        self._state_calls += 1
        return self._states[self._state_calls - 1]

    def reorder(self, rows: Tensor) -> None:
        """Let row i go on from what row `rows[i]` has read, as beam search needs."""
        filled = [buffer[:, :, : self.length] for layer in self._layers for buffer in (layer.keys, layer.values)]
        for tensor in (*filled, *self._states, *([] if self._real is None else [self._real])):
            tensor.copy_(tensor[rows])

    def n_seen(self, device: torch.device) -> Tensor:
        """How many real tokens each row has, (B or 1, 1)."""
        if self._real is None:
            return torch.full((1, 1), self.length, device=device)
        return self._real.sum(1, keepdim=True)

    def as_ring(self, index: int, size: int) -> Ring:
        """A copy of one layer's latest `size` tokens."""
        layer = self._layers[index]
        if layer.size < self.capacity:
            return layer.resized(size)
        k, v = layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
        ring = Ring.empty(k, v, size)
        ring.write(k, v, self._real, self.n_seen(k.device))
        return ring

    def _extend_window(self, ring: Ring, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Places | None]:
        start, n_seen = self.length - k.size(2), self.n_seen(k.device)
        real = None if self._real is None else self._real[:, start:]
        if start == 0:
            ring.write(k, v, real, n_seen)
            return k, v, None
        if k.size(2) == 1 and (real is None or real.all()):
            return ring.step(k, v, n_seen - 1)

        n_before = n_seen - (k.size(2) if real is None else real.sum(1, keepdim=True))
        n_old = min(start, ring.size)
        old_k, old_v, old_positions = ring.read(n_before, n_old)
        ring.write(k, v, real, n_seen)
        slots = torch.arange(start - n_old, self.length, device=k.device)[None]
        places = Places(slots, slots)
        if real is not None:
            positions = torch.cat([old_positions, (n_before + real.cumsum(1) - 1).clamp(min=0)], 1)
            places = Places(slots, positions, torch.cat([old_positions >= 0, real], 1))
        return torch.cat([old_k, k], 2), torch.cat([old_v, v], 2), places

    def _allocate(self, k: Tensor, v: Tensor, window: int | None) -> Ring:
        if window is not None and window < self.capacity:
            return Ring.empty(k, v, window)
        return Ring(*(part.new_empty(*part.shape[:2], self.capacity, part.size(3)) for part in (k, v)))
