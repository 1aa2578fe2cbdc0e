"""Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.components.context import Context
from zoo.components.recurrence import recur
from zoo.components.recurrent.convolution import CausalConv
from zoo.components.recurrent.decay import Decay, widen
from zoo.components.roles import Attention
from zoo.errors import ZooError, require_positive
from zoo.kernels.chunks import CHUNK_SIZE
from zoo.kernels.linear import Linear
from zoo.kernels.scan import scan
from zoo.registry import register


@register
class Mamba2(Attention):
    """A selective state space model with one decay for each head: Transformers are SSMs (Dao and Gu, 2024).

    Args:
        head_dim: The width of a head. By default the heads together are twice as wide as the model.
        state_size: The numbers of state for each channel.
        n_groups: Groups of heads, each with its own vectors for writing and reading the state, and its own norm.
        kernel_size: The positions that the convolution before the scan reads.
        bias: Whether the projections have biases.
        conv_bias: Whether the convolution has one.
        eps: That of the norm on the output.
    """

    output_projections = ("out_proj",)
    keeps_init = ("conv", "decay", "skip")

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        *,
        head_dim: int | None = None,
        state_size: int = 64,
        n_groups: int = 1,
        kernel_size: int = 4,
        bias: bool = False,
        conv_bias: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        require_positive(head_dim=head_dim, state_size=state_size, n_groups=n_groups, eps=eps)
        if head_dim is None and 2 * d_model % n_heads:
            raise ZooError(f"n_heads ({n_heads}) must divide 2 x d_model ({2 * d_model}), unless head_dim is set.")
        if n_heads % n_groups:
            raise ZooError(f"n_heads ({n_heads}) must be a multiple of n_groups ({n_groups}).")
        self.n_heads, self.head_dim = n_heads, head_dim or 2 * d_model // n_heads
        self.state_size, self.n_groups, self.eps = state_size, n_groups, eps

        self.d_inner, self.d_groups = n_heads * self.head_dim, n_groups * state_size
        self.d_conv = self.d_inner + 2 * self.d_groups
        self.in_proj = Linear(d_model, self.d_inner + self.d_conv + n_heads, bias=bias)
        self.conv = CausalConv(self.d_conv, kernel_size, conv_bias)
        self.decay = Decay(n_heads)
        self.skip = nn.Parameter(torch.ones(n_heads))  # the paper's D
        self.gain = nn.Parameter(torch.ones(self.d_inner))
        self.out_proj = Linear(self.d_inner, d_model, bias=bias)
        self.parameter_kinds = {"conv": "no_decay"}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gate, mixed, forget = self.in_proj(x).split([self.d_inner, self.d_conv, self.n_heads], dim=-1)
        v, b, c = widen(F.silu(self.conv(mixed, context))).split([self.d_inner, self.d_groups, self.d_groups], dim=-1)
        v = v.unflatten(-1, (self.n_heads, -1))
        b, c = b.unflatten(-1, (self.n_groups, -1)), c.unflatten(-1, (self.n_groups, -1))
        log_decay, step = self.decay(forget)

        state = context.state(lambda: v.new_zeros(len(x), self.n_heads, self.head_dim, self.state_size))
        y = recur(scan, state, [v * step[..., None], b, c, log_decay], context)
        y = torch.addcmul(y, v, self.skip[:, None]).flatten(2) * F.silu(gate)

        groups = y.unflatten(-1, (self.n_groups, -1))
        y = F.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(2)
        return self.out_proj(y.to(x.dtype) * self.gain)

    def flops(self, seq_len: int) -> float:
        within_chunk = 2 * min(seq_len, CHUNK_SIZE) * (self.d_groups + self.d_inner)
        with_state = 4 * self.d_inner * self.state_size
        return 2 * sum(p.numel() for p in self.parameters()) + within_chunk + with_state
