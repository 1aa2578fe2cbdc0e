"""What an attention may know beyond its input."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.components.roles import Positions
from zoo.errors import ZooError


@dataclass
class Context:
    """One model call's positions, masks and cache. A part hands it to `zoo.attend`, which reads it."""

    positions: Tensor  # (B, T) or (1, T); padding takes up no position, and each document starts at 0
    real: Tensor | None = None  # (B, cached + T), false on padding
    documents: Tensor | None = None  # (B, T) ascending numbers; a token sees only its own document
    cache: KVCache | None = None
    encoding: Positions | None = None
    memo: dict[Any, Any] = field(default_factory=dict)  # values that are the same for every layer of this call

    @classmethod
    def of(
        cls,
        x: Tensor,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: KVCache | None = None,
        encoding: Positions | None = None,
    ) -> Self:
        """The context for one call on `x`, (B, T, ...). This advances the cache by T."""
        batch, length = x.shape[:2]
        for name, given in (("attention_mask", attention_mask), ("documents", documents)):
            if given is not None and given.shape != (batch, length):
                raise ZooError(f"{name} must have the shape {(batch, length)}, but has {tuple(given.shape)}.")
        if documents is not None and (cache is not None or attention_mask is not None):
            raise ZooError("documents is for packed training batches, which have neither padding nor a cache.")

        real = None if attention_mask is None else attention_mask.bool()
        start = 0
        if cache is not None:
            start, real = cache.advance(batch, length, real)
        if real is not None:
            positions = (real.cumsum(1)[:, start:] - 1).clamp(min=0)
        else:
            positions = torch.arange(start, start + length, device=x.device)[None]
        if documents is not None:
            documents = documents.contiguous()
            positions = positions - torch.searchsorted(documents, documents)
        return cls(positions, real, documents, cache, encoding)
