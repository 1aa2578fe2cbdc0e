"""The choice of a path for attention under a mask."""

from collections.abc import Sequence

from torch import Tensor

from zoo.kernels.attention import ScoreMod, dense_attention, is_long
from zoo.kernels.flash_tiles import flash_tiles
from zoo.kernels.masks import Mask
from zoo.kernels.tiled_attention import tiled_attention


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
    if not is_long(q, k):
        return dense_attention(q, k, v, mask, scale, score_mods, sinks)
    if q.is_cpu and not score_mods:
        return flash_tiles(q, k, v, mask, scale, sinks)
    return tiled_attention(q, k, v, mask, scale, score_mods, sinks)
