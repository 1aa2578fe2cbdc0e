"""Products for decoding on a CPU, written as sums, so that the compiler makes one kernel of a whole block."""

import math

import torch
from torch import Tensor

from zoo.kernels.tracing import is_exporting

_STREAMS = 8  # a core reads memory about 1.4 times as fast from this many places at once as from one


def matvec(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in at least fp32, from weights of any type. Only for compiled code, which widens as it reads."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x, parts = x.to(wide).unsqueeze(-2), weight.chunk(math.gcd(len(weight), _STREAMS))
    return torch.cat([(part.to(wide) * x).sum(-1) for part in parts], -1)


def is_decoding_on_cpu(x: Tensor) -> bool:
    """Whether this is compiled inference on a CPU, which the functions here are for."""
    if not (torch.compiler.is_compiling() and x.is_cpu):
        return False
    return not (torch.is_grad_enabled() or is_exporting() or torch.is_autocast_enabled("cpu"))


def one_query_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention for one query a row, as sums that the compiler fuses with the rest of the block."""
    wide = torch.promote_types(q.dtype, torch.float32)
    groups = _stored(q.to(wide)).unflatten(1, (k.size(1), -1))  # (B, key heads, group, 1, head_dim)
    scores = (groups * k[:, :, None].to(wide)).sum(-1) * scale
    if mask is not None:
        scores = scores + _stored(torch.where(mask, 0.0, -torch.inf))
    mixed = (_stored(scores.softmax(-1))[..., None] * v[:, :, None].to(wide)).sum(-2)
    return mixed.flatten(1, 2)[:, :, None].to(q.dtype)


def _stored(x: Tensor) -> Tensor:
    """Makes the compiler write `x` out. It would otherwise compute it again at each use: a rotation for every key."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())
