"""Attention for a tile of queries at a time, on any device and with any `score_mod`.

Each tile is the plain path on the keys within its reach, and is computed again in the backward pass. Autograd does the
rest, so gradients also reach the sinks and whatever a `score_mod` closes over.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from zoo.kernels.attention import ScoreMod, dense_attention
from zoo.kernels.masks import Mask
from zoo.kernels.tracing import has_values, never_compiled

CPU_TILE, GPU_TILE = 128, 1024


@never_compiled  # the shapes depend on the data
def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float | None,
    score_mods: Sequence[ScoreMod],
    sinks: Tensor | None,
) -> Tensor:
    """`dense_attention`, equal to it up to rounding."""
    if not has_values(q):
        return dense_attention(q, k, v, mask, scale, score_mods, sinks)
    size = CPU_TILE if q.is_cpu else GPU_TILE
    # A slice's gradient is as large as the whole tensor, so the tiles join pieces instead.
    q_pieces, k_pieces, v_pieces = (part.split(size, 2) for part in (q, k, v))

    def attend_tile(queries: Tensor, tile_mask: Mask, pieces: slice) -> Tensor:
        keys, values = torch.cat(k_pieces[pieces], 2), torch.cat(v_pieces[pieces], 2)
        return dense_attention(queries, keys, values, tile_mask, scale, score_mods, sinks)

    starts, ends = mask.reach_in_blocks(size)
    outputs = []
    for index, (start, end) in enumerate(zip(starts.amin(0).tolist(), ends.amax(0).tolist(), strict=True)):
        tile_mask = mask.part(slice(None), slice(index * size, (index + 1) * size), slice(start * size, end * size))
        tile = q_pieces[index], tile_mask, slice(start, end)
        outputs.append(
            checkpoint(attend_tile, *tile, use_reentrant=False) if torch.is_grad_enabled() else attend_tile(*tile)
        )
    return torch.cat(outputs, 2)
