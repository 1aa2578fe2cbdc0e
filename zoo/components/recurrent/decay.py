"""How fast a recurrent state forgets."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Decay(nn.Module):
    """Mamba-2's forget gate. Each token chooses a step of time, over which each head's state decays at its own rate.

    The heads start with memories of about one to a thousand tokens.
    """

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        step = torch.empty(n_heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 16).log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, T, heads), the log of each decay and the step, both in fp32 at least."""
        step = F.softplus(widen(x) + self.step_bias)
        return -widen(self.log_rate).exp() * step, step


def widen(x: Tensor) -> Tensor:
    """Half precision as fp32. What feeds a state needs it, since errors add up along the sequence."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
