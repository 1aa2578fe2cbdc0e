"""Short causal convolutions."""

import torch
from torch import Tensor, nn

from zoo.components.context import Context
from zoo.components.recurrence import convolve
from zoo.components.roles import Attention
from zoo.errors import require_within
from zoo.kernels.linear import Linear
from zoo.registry import register


@register
class GatedShortConv(Attention):
    """A short convolution between two gates, as in LFM2 (Liquid AI, 2025). It sees only the last few tokens.

    Args:
        kernel_size: The positions that the convolution reads, its own included.
        bias: Whether the projections and the convolution have biases.
    """

    output_projections = ("out_proj",)

    def __init__(self, d_model: int, n_heads: int, *, kernel_size: int = 3, bias: bool = False) -> None:
        super().__init__()
        self.in_proj = Linear(d_model, 3 * d_model, bias=bias)
        self.conv = CausalConv(d_model, kernel_size, bias)
        self.out_proj = Linear(d_model, d_model, bias=bias)
        self.parameter_kinds = {"conv": "no_decay"}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        in_gate, out_gate, x = self.in_proj(x).chunk(3, dim=-1)
        return self.out_proj(out_gate * self.conv(in_gate * x, context))

    def flops(self, seq_len: int) -> float:
        return 2 * sum(p.numel() for p in self.parameters())


class CausalConv(nn.Module):
    """Each channel becomes a weighted sum of its last few values. The weight is laid out as in a depthwise Conv1d."""

    def __init__(self, channels: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        require_within(1, 65, kernel_size=kernel_size)
        bound = kernel_size**-0.5  # as in nn.Conv1d
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return convolve(x, self.weight[:, 0], self.bias, context)
