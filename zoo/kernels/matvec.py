"""The product of a matrix and a few rows, written so that the compiler makes one pass over the weights."""

import math

import torch
from torch import Tensor

_STREAMS = 8  # a core reads memory about 1.4 times as fast from this many places at once as from one


def matvec(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in at least fp32, from weights of any type. Only for compiled code, which widens as it reads."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x, parts = x.to(wide).unsqueeze(-2), weight.chunk(math.gcd(len(weight), _STREAMS))
    return torch.cat([(part.to(wide) * x).sum(-1) for part in parts], -1)
