"""Causal attention as two matrix products, for the one case in which the fused kernel is slow.

On AMD processors the fused kernel's bf16 backward pass takes several times as long as oneDNN's batched products. For
short sequences the scores are small enough to keep. As in `linear`, a fixed rule makes the choice.
"""

import torch
from torch import Tensor

from zoo.hardware import native_bf16
from zoo.kernels import linear

_MAX_LENGTH = 512
_QUERIES = 128  # at a time, each group with only the keys up to its own end
_NATIVE = native_bf16(torch.device("cpu"))


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether this is bf16 training on short sequences, on a processor where that pays."""
    return (
        linear.FAST_CPU
        and _NATIVE
        and linear.eager_on_cpu(q, k, v)
        and q.dtype is torch.bfloat16
        and q.requires_grad
        and q.size(2) <= _MAX_LENGTH
        and bool(torch.backends.mkldnn.enabled)
    )


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """`F.scaled_dot_product_attention` with `is_causal` and `enable_gqa`, equal to it up to rounding."""
    batch, heads, _, head_dim = q.shape
    if (group := heads // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))  # (B x heads, T, head_dim)
    outputs, end = [], 0
    for queries in q.split(_QUERIES, 1):
        start, end = end, end + queries.size(1)
        future = q.new_full((end - start, end), -torch.inf).triu(start + 1)
        scores = torch.baddbmm(future, queries, k[:, :end].mT, alpha=head_dim**-0.5 if scale is None else scale)
        outputs.append(scores.softmax(-1) @ v[:, :end])
    return torch.cat(outputs, 1).unflatten(0, (batch, heads))
