"""The choice of a fused kernel for attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels import short_attention


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """`F.scaled_dot_product_attention` with grouped heads, equal to it up to rounding."""
    if is_causal and short_attention.suits(q, k, v):
        return short_attention.causal(q, k, v, scale)
    grouped = k.size(1) != q.size(1)
    if grouped and not is_causal and q.size(2) == 1:  # as one head's queries, a group reads its keys once
        batch, heads, _, head_dim = q.shape
        groups = q.reshape(batch, k.size(1), -1, head_dim)
        return F.scaled_dot_product_attention(groups, k, v, mask, scale=scale).reshape(batch, heads, 1, -1)
    if grouped and q.is_cuda and (mask is not None or q.dtype is torch.float32):  # that fused kernel takes no groups
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)
