"""Gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.context import Context
from zoo.components.norms import RMSNorm
from zoo.components.recurrence import recur
from zoo.components.recurrent.convolution import CausalConv
from zoo.components.recurrent.decay import Decay, widen
from zoo.components.roles import Attention
from zoo.errors import ZooError, require_positive
from zoo.kernels.chunks import CHUNK_SIZE
from zoo.kernels.delta_rule import delta_rule
from zoo.kernels.linear import Linear
from zoo.registry import register


@register
class GatedDeltaNet(Attention):
    """A fading memory of keys and values that each token corrects: Gated Delta Networks (Yang et al., 2024).

    Args:
        negative_eigenvalues: Whether a correction may overshoot and flip the state's sign, which lets the model track
            states such as parity (Grazzi et al., 2024).
        n_key_heads: Heads of queries and keys; n_heads by default.
        n_value_heads: Heads of values, each with a state; a multiple of n_key_heads, and equal to it by default.
        key_dim: The width of a query or key; d_model / n_heads by default.
        value_dim: The width of a value; key_dim by default.
        kernel_size: The positions that the convolution on queries, keys and values reads.
        eps: That of the norm on each head's output.
    """

    output_projections = ("out_proj",)
    keeps_init = ("conv", "decay")

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        *,
        negative_eigenvalues: bool = False,
        n_key_heads: int | None = None,
        n_value_heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        kernel_size: int = 4,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        require_positive(n_key_heads=n_key_heads, n_value_heads=n_value_heads, key_dim=key_dim, value_dim=value_dim)
        if key_dim is None and d_model % n_heads:
            raise ZooError(f"d_model ({d_model}) must be a multiple of n_heads ({n_heads}), unless key_dim is set.")
        self.n_key_heads = n_key_heads or n_heads
        self.n_value_heads = n_value_heads or self.n_key_heads
        if self.n_value_heads % self.n_key_heads:
            raise ZooError(f"n_value_heads ({n_value_heads}) must be a multiple of n_key_heads ({self.n_key_heads}).")
        self.key_dim = key_dim or d_model // n_heads
        self.value_dim = value_dim or self.key_dim
        self.max_beta = 2 if negative_eigenvalues else 1

        self.d_keys, self.d_values = self.n_key_heads * self.key_dim, self.n_value_heads * self.value_dim
        self.in_proj = Linear(d_model, 2 * self.d_keys + 2 * self.d_values, bias=False)  # q, k, v, the output's gate
        self.beta_decay_proj = Linear(d_model, 2 * self.n_value_heads, bias=False)
        self.conv = CausalConv(2 * self.d_keys + self.d_values, kernel_size, bias=False)
        self.decay = Decay(self.n_value_heads)
        self.norm = RMSNorm(self.value_dim, eps=eps)
        self.out_proj = Linear(self.d_values, d_model, bias=False)
        self.parameter_kinds = {"conv": "no_decay"}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, gate = self.in_proj(x).split([2 * self.d_keys + self.d_values, self.d_values], dim=-1)
        q, k, v = widen(F.silu(self.conv(qkv, context))).split([self.d_keys, self.d_keys, self.d_values], dim=-1)
        q, k = self._unit_heads(q) * self.key_dim**-0.5, self._unit_heads(k)
        v = v.unflatten(-1, (self.n_value_heads, self.value_dim))

        beta, forget = self.beta_decay_proj(x).chunk(2, dim=-1)
        beta = self.max_beta * widen(beta).sigmoid()  # how much of its error a token corrects
        log_decay, _ = self.decay(forget)

        state = context.state(lambda: v.new_zeros(len(x), self.n_value_heads, self.key_dim, self.value_dim))
        y = recur(delta_rule, state, [q, k, v, log_decay, beta], context)
        return self.out_proj(self.norm(y.to(x.dtype)).flatten(2) * F.silu(gate))

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Queries or keys of length 1, one for each value head."""
        x = x.unflatten(-1, (self.n_key_heads, self.key_dim))
        x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        repeats = self.n_value_heads // self.n_key_heads
        return x if repeats == 1 else x.repeat_interleave(repeats, dim=2)

    def flops(self, seq_len: int) -> float:
        within_chunk = 4 * min(seq_len, CHUNK_SIZE) * (self.key_dim + self.value_dim)
        with_state = 6 * self.key_dim * self.value_dim
        return 2 * sum(p.numel() for p in self.parameters()) + self.n_value_heads * (within_chunk + with_state)
