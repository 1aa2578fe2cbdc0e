"""The keys, values and recurrent states of the tokens seen so far."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooError


class KVCache:
    """Lets a model continue a sequence without reading it again. The caller owns it; a model keeps no state.

    Each call of `extend` or `state` within one model call has buffers of its own, found by the order of the calls. A
    model may therefore apply a block twice, or attend twice in a block, with no bookkeeping.

    Example:
        cache = KVCache(capacity=64)
        logits = net(prompt, cache=cache)
        logits = net(next_token, cache=cache)
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._batch = 0
        self._real: Tensor | None = None
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self._states: list[Tensor] = []
        self._calls = self._state_calls = 0

    @property
    def nbytes(self) -> int:
        """The memory that the keys, values and states take."""
        return sum(k.nbytes + v.nbytes for k, v in self._buffers) + sum(state.nbytes for state in self._states)

    def advance(self, batch: int, length: int, real: Tensor | None) -> tuple[int, Tensor | None]:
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
        self.length, self._batch = start + length, batch
        self._calls = self._state_calls = 0
        return start, self._real

    def rewind(self, length: int) -> bool:
        """Forget all but the first `length` tokens, and say if that worked. A recurrent state cannot go back."""
        if length < self.length and (self._states or self._real is not None):
            return False
        self.length = min(length, self.length)
        return True

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this call's keys and values, (B, heads, T, head_dim), and return those of all tokens so far."""
        if self._calls == len(self._buffers):
            self._buffers.append((self._allocate(k), self._allocate(v)))
        keys, values = self._buffers[self._calls]
        self._calls += 1
        if (keys.dtype, values.dtype) != (k.dtype, v.dtype):
            raise ZooError(f"The cache was filled in {values.dtype}, not {v.dtype}. Use one precision for all calls.")
        new = slice(self.length - k.size(2), self.length)
        keys[:, :, new], values[:, :, new] = k, v
        return keys[:, :, : self.length], values[:, :, : self.length]

    def state(self, initial: Callable[[], Tensor]) -> Tensor:
        """The state that the previous model call left here, or at first a copy of `initial()`."""
        if self._state_calls == len(self._states):
            self._states.append(initial().clone())
        self._state_calls += 1
        return self._states[self._state_calls - 1]

    def reorder(self, rows: Tensor) -> None:
        """Let row i go on from what row `rows[i]` has read, as beam search needs."""
        filled = [buffer[:, :, : self.length] for pair in self._buffers for buffer in pair]
        for tensor in (*filled, *self._states, *([] if self._real is None else [self._real])):
            tensor.copy_(tensor[rows])

    def _allocate(self, like: Tensor) -> Tensor:
        batch, heads, _, head_dim = like.shape
        return like.new_empty(batch, heads, self.capacity, head_dim)
