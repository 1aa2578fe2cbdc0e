"""The choice of a path for attention under a mask."""

from collections.abc import Sequence

from torch import Tensor

from zoo.kernels.attention import ScoreMod, dense_attention
from zoo.kernels.masks import Mask


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float | None,
    score_mods: Sequence[ScoreMod],
    sinks: Tensor | None,
) -> Tensor:
    """`dense_attention`, equal to it up to rounding."""
    return dense_attention(q, k, v, mask, scale, score_mods, sinks)
