"""The one attention core: positions, cache, causality, window, padding and documents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components import short_attention
from zoo.components.context import Context


def attend(
    q: Tensor, k: Tensor, v: Tensor, context: Context, *, window: int | None = None, scale: float | None = None
) -> Tensor:
    """Causal attention on the fused kernel, from (B, heads, T, head_dim) to the same shape.

    Args:
        q: Queries.
        k: Keys. With fewer heads than `q`, each serves a group of neighbouring query heads.
        v: Values, with as many heads as `k`.
        context: What the block was given.
        window: How many tokens a query sees, itself included. All by default.
        scale: The factor on the scores, 1 / sqrt(head_dim) by default.
    """
    if context.encoding is not None:
        q, k = context.encoding.rotate(q, k, context)
    if context.cache is not None:
        k, v = context.cache.extend(k, v)
    mask, is_causal = _mask(q.size(2), k.size(2), window, context)
    if is_causal and short_attention.suits(q, k, v):
        return short_attention.causal(q, k, v, scale)
    grouped = k.size(1) != q.size(1)
    if grouped and context.cache is not None and q.size(2) == 1:  # as one head's queries, a group reads its keys once
        batch, heads, _, head_dim = q.shape
        groups = q.reshape(batch, k.size(1), -1, head_dim)
        return F.scaled_dot_product_attention(groups, k, v, mask, scale=scale).reshape(batch, heads, 1, -1)
    if grouped and q.is_cuda and (mask is not None or q.dtype is torch.float32):  # that fused kernel takes no groups
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)


def _mask(n_queries: int, n_keys: int, window: int | None, context: Context) -> tuple[Tensor | None, bool]:
    """The keys that each query sees, or None where the kernel needs no mask; and the kernel's `is_causal`."""
    if context.real is None and context.documents is None and window is None:
        if context.cache is None or n_queries == n_keys:  # `is_causal` aligns top-left, so it needs a square
            return None, True
        if n_queries == 1:
            return None, False

    slots = torch.arange(n_keys, device=context.positions.device)
    distance = slots[n_keys - n_queries :, None] - slots  # (queries, keys)
    visible = distance >= 0
    if window is not None:  # padding takes up no room in it
        places = slots if context.real is None else context.real.cumsum(1)[:, None]
        visible = visible & (places[..., n_keys - n_queries :, None] - places[..., None, :] < window)
    if context.documents is not None:
        visible = visible & (context.documents[:, None, :, None] == context.documents[:, None, None, :])
    if context.real is not None:  # padding sees itself, since a query with no key at all can give NaN
        visible = visible & (context.real[:, None, None, :] | (distance == 0))
    return visible, False
