"""Attention over all queries and keys at once: on a fused kernel, or with its scores written out."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels import matvec, short_attention
from zoo.kernels.masks import Mask
from zoo.kernels.tracing import must_not_branch

# (score, head, q_position, k_position) -> score, elementwise over tensors that broadcast
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

CPU_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # as a FLOP counter sees it


# Up to this many tokens, a mask or the scores of all pairs take little memory, and one call is the fastest.
CPU_SHORT, GPU_SHORT = 512, 4096


def is_long(q: Tensor, k: Tensor) -> bool:
    """Whether there are too many pairs of a query and a key to hold a number for each."""
    if must_not_branch():
        return False
    short = CPU_SHORT if q.is_cpu else GPU_SHORT
    return q.size(2) > short // 8 and q.size(2) * k.size(2) > short**2


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.size(3) ** -0.5 if scale is None else scale


def fusable(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three with one width and adjacent channels, without which torch writes the scores out. Zeros fill them up."""
    width = max(q.size(3), v.size(3))
    parts = [part if part.size(3) == width else F.pad(part, (0, width - part.size(3))) for part in (q, k, v)]
    q, k, v = (part if part.stride(3) == 1 else part.contiguous() for part in parts)
    return q, k, v


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """`F.scaled_dot_product_attention` with grouped heads, equal to it up to rounding."""
    if is_causal and short_attention.suits(q, k, v):
        return short_attention.causal(q, k, v, scale)
    if q.size(3) != v.size(3) and is_long(q, k):
        return fused_attention(*fusable(q, k, v), mask, is_causal, scale_of(q, scale))[..., : v.size(3)]
    if q.size(2) == 1 and not is_causal and matvec.is_decoding_on_cpu(q):
        return matvec.one_query_attention(q, k, v, mask, scale_of(q, scale))
    grouped = k.size(1) != q.size(1)
    if grouped and not is_causal and q.size(2) == 1:  # as one head's queries, a group reads its keys once
        batch, heads, _, head_dim = q.shape
        groups = q.reshape(batch, k.size(1), -1, head_dim)
        return F.scaled_dot_product_attention(groups, k, v, mask, scale=scale).reshape(batch, heads, 1, -1)
    if grouped and q.is_cuda and (mask is not None or q.dtype is torch.float32):  # that fused kernel takes no groups
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float | None,
    score_mods: Sequence[ScoreMod],
    sinks: Tensor | None,
) -> Tensor:
    """The plain path, which the others must equal. Its memory grows with n_queries x n_keys."""
    if not score_mods and sinks is None:  # the fused kernel can neither change scores nor add sinks
        return fused_attention(q, k, v, mask.dense(), False, scale)
    n_heads, n_queries = q.shape[1:3]
    k, v = (part.repeat_interleave(n_heads // part.size(1), 1) for part in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale_of(q, scale)
    head = torch.arange(n_heads, device=q.device).view(1, -1, 1, 1)
    for score_mod in score_mods:
        scores = score_mod(scores, head, mask.queries.position[:, None, :, None], mask.keys.position[:, None, None, :])
    scores = torch.where(mask.dense(), scores, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(len(q), -1, n_queries, 1)], -1)
    return scores.softmax(-1)[..., : k.size(2)].to(v.dtype) @ v
