"""Choosing the next token from logits."""

import math

import torch
from torch import Tensor

from zoo.errors import ZooError, require_positive, require_within


class Sampler:
    """Picks one sequence's tokens. It has its own random stream, so a batch's other rows cannot affect it."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        require_within(0, math.inf, temperature=temperature)
        require_positive(top_k=top_k)
        if not 0 < top_p <= 1:
            raise ZooError(f"top_p must be greater than 0 and at most 1, but is {top_p}.")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())) if seed is None else seed % 2**64)

    def __call__(self, logits: Tensor) -> int:
        """Pick from (vocab_size,) logits, on the CPU or a CUDA device. Each kind of device draws other numbers."""
        if self.generator.device.type != logits.device.type:
            self.generator = torch.Generator(logits.device).manual_seed(self.generator.initial_seed())
        best, token = logits.max(0)
        if not math.isfinite(best):
            raise ZooError("The model gave non-finite logits. If its dtype is float16, try float32.")
        if self.temperature == 0:
            return int(token)
        scores = (logits.double() - best) / self.temperature  # at most 0, so no temperature overflows
        if self.top_k is None and self.top_p == 1:
            return int(torch.multinomial(scores.softmax(0), 1, generator=self.generator))
        ranked = logits.topk(min(self.top_k or len(logits), len(logits))).indices
        shares = scores[ranked].softmax(0)
        shares[1:][shares.cumsum(0)[:-1] >= self.top_p] = 0  # keep the fewest tokens that reach top_p
        return int(ranked[torch.multinomial(shares, 1, generator=self.generator)])
