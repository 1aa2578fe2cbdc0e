"""Mixers that take the attention's slot, train in linear time, and decode from a state of constant size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.components.attention import default_head_dim
from zoo.components.context import Context
from zoo.components.norms import RMSNorm
from zoo.components.recur import convolve, recur
from zoo.components.roles import Attention
from zoo.errors import ZooError, require_positive, require_within
from zoo.kernels.channel_delta_rule import channel_delta_rule
from zoo.kernels.chunks import CHUNK_SIZE
from zoo.kernels.delta_rule import delta_rule
from zoo.kernels.linear import Linear
from zoo.kernels.scan import scan
from zoo.registry import Pieces, register


@register
class Mamba2(Attention):
    """A selective state space model with one decay for each head: Transformers are SSMs (Dao and Gu, 2024).

    Args:
        n_value_heads: Heads, each with a state; n_heads by default.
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
        n_value_heads: int | None = None,
        head_dim: int | None = None,
        state_size: int = 64,
        n_groups: int = 1,
        kernel_size: int = 4,
        bias: bool = False,
        conv_bias: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        require_positive(n_value_heads=n_value_heads, head_dim=head_dim)
        require_positive(state_size=state_size, n_groups=n_groups, eps=eps)
        self.n_value_heads = n_heads = n_value_heads or n_heads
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
        v, b, c = _widen(F.silu(self.conv(mixed, context))).split([self.d_inner, self.d_groups, self.d_groups], dim=-1)
        v = v.unflatten(-1, (self.n_heads, -1))
        b, c = b.unflatten(-1, (self.n_groups, -1)), c.unflatten(-1, (self.n_groups, -1))
        log_decay, step = self.decay(forget)

        state = context.state(lambda: v.new_zeros(x.size(0), self.n_heads, self.head_dim, self.state_size))
        y = recur(scan, state, [v * step[..., None], b, c, log_decay], context, restarts=True)
        y = torch.addcmul(y, v, self.skip[:, None]).flatten(2) * F.silu(gate)

        groups = y.unflatten(-1, (self.n_groups, -1))
        y = F.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(2)
        return self.out_proj(y.to(x.dtype) * self.gain)

    def matrix_pieces(self) -> Pieces:
        heads, groups = [self.head_dim] * self.n_heads, [self.state_size] * self.n_groups
        return {"in_proj": [*heads, *heads, *groups, *groups, self.n_heads]}  # gate, v, b, c, forget

    def flops(self, seq_len: int) -> float:
        within_chunk = 2 * min(seq_len, CHUNK_SIZE) * (self.d_groups + self.d_inner)
        with_state = 4 * self.d_inner * self.state_size
        return 2 * sum(p.numel() for p in self.parameters()) + within_chunk + with_state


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
        self.n_key_heads = n_key_heads or n_heads
        self.n_value_heads = n_value_heads or self.n_key_heads
        if self.n_value_heads % self.n_key_heads:
            raise ZooError(f"n_value_heads ({n_value_heads}) must be a multiple of n_key_heads ({self.n_key_heads}).")
        self.key_dim = key_dim or default_head_dim(d_model, n_heads)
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
        q, k, v = _widen(F.silu(self.conv(qkv, context))).split([self.d_keys, self.d_keys, self.d_values], dim=-1)
        q, k = self._unit_heads(q) * self.key_dim**-0.5, self._unit_heads(k)
        v = v.unflatten(-1, (self.n_value_heads, self.value_dim))

        beta, forget = self.beta_decay_proj(x).chunk(2, dim=-1)
        beta = self.max_beta * _widen(beta).sigmoid()  # how much of its error a token corrects
        log_decay, _ = self.decay(forget)

        state = context.state(lambda: v.new_zeros(x.size(0), self.n_value_heads, self.key_dim, self.value_dim))
        y = recur(delta_rule, state, [q, k, v, log_decay, beta], context, restarts=True)
        return self.out_proj(self.norm(y.to(x.dtype)).flatten(2) * F.silu(gate))

    def matrix_pieces(self) -> Pieces:
        keys, values = [self.key_dim] * self.n_key_heads, [self.value_dim] * self.n_value_heads
        return {"in_proj": [*keys, *keys, *values, *values], "beta_decay_proj": 2}

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Queries or keys of length 1, one for each value head."""
        x = _unit_length(x.unflatten(-1, (self.n_key_heads, self.key_dim)))
        repeats = self.n_value_heads // self.n_key_heads
        return x if repeats == 1 else x.repeat_interleave(repeats, dim=2)

    def flops(self, seq_len: int) -> float:
        within_chunk = 4 * min(seq_len, CHUNK_SIZE) * (self.key_dim + self.value_dim)
        with_state = 6 * self.key_dim * self.value_dim
        return 2 * sum(p.numel() for p in self.parameters()) + self.n_value_heads * (within_chunk + with_state)


@register
class KimiDeltaAttention(Attention):
    """Gated DeltaNet with a decay for each channel of the keys: Kimi Linear (Kimi Team, 2025).

    Args:
        n_key_heads: Heads of queries, keys and values; n_heads by default.
        key_dim: The width of a query, key or value, and the rank of both gates; d_model / n_heads by default.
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
        n_key_heads: int | None = None,
        key_dim: int | None = None,
        kernel_size: int = 4,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        require_positive(n_key_heads=n_key_heads, key_dim=key_dim)
        self.n_key_heads, self.key_dim = n_key_heads or n_heads, key_dim or default_head_dim(d_model, n_heads)

        d_keys = self.n_key_heads * self.key_dim
        self.in_proj = Linear(d_model, 3 * d_keys, bias=False)  # q, k, v
        self.beta_proj = Linear(d_model, self.n_key_heads, bias=False)
        self.decay_proj = _low_rank(d_model, self.key_dim, d_keys)
        self.gate_proj = _low_rank(d_model, self.key_dim, d_keys)
        self.conv = CausalConv(3 * d_keys, kernel_size, bias=False)
        self.decay = Decay(self.n_key_heads, channels=self.key_dim)
        self.norm = RMSNorm(self.key_dim, eps=eps)
        self.out_proj = Linear(d_keys, d_model, bias=False)
        self.parameter_kinds = {"conv": "no_decay"}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = (self.n_key_heads, self.key_dim)
        q, k, v = _widen(F.silu(self.conv(self.in_proj(x), context))).unflatten(-1, (3, *heads)).unbind(2)
        q, k = _unit_length(q) * self.key_dim**-0.5, _unit_length(k)
        beta = _widen(self.beta_proj(x)).sigmoid()  # how much of its error a token corrects
        log_decay, _ = self.decay(self.decay_proj(x))

        state = context.state(lambda: v.new_zeros(x.size(0), *heads, self.key_dim))
        y = recur(channel_delta_rule, state, [q, k, v, log_decay.unflatten(-1, heads), beta], context, restarts=True)
        return self.out_proj(self.norm(y.to(x.dtype)).flatten(2) * self.gate_proj(x).sigmoid())

    def matrix_pieces(self) -> Pieces:
        return {"in_proj": 3 * self.n_key_heads, "decay_proj.1": self.n_key_heads, "gate_proj.1": self.n_key_heads}

    def flops(self, seq_len: int) -> float:
        within_chunk = (6 * min(seq_len, CHUNK_SIZE) - 2) * self.key_dim
        with_state = 6 * self.key_dim**2
        return 2 * sum(p.numel() for p in self.parameters()) + self.n_key_heads * (within_chunk + with_state)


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
        context.require_causal(type(self).__name__)
        in_gate, out_gate, x = self.in_proj(x).chunk(3, dim=-1)
        return self.out_proj(out_gate * self.conv(in_gate * x, context))

    def matrix_pieces(self) -> Pieces:
        return {"in_proj": 3}

    def flops(self, seq_len: int) -> float:
        return 2 * sum(p.numel() for p in self.parameters())


class CausalConv(nn.Module):
    """Each channel becomes a weighted sum of its last few values. The weight is laid out as in a depthwise Conv1d."""

    def __init__(self, channels: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        require_within(1, 65, kernel_size=kernel_size)
        bound = kernel_size**-0.5  # as in nn.Conv1d
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return convolve(x, self.weight[:, 0], self.bias, context)


class Decay(nn.Module):
    """Mamba-2's forget gate. Each token chooses a step of time, over which each head's state decays at its own rate.

    The heads start with memories of about one to a thousand tokens. Each of a head's `channels` has a step of its own.
    """

    def __init__(self, n_heads: int, channels: int = 1) -> None:
        super().__init__()
        self.channels = channels
        step = torch.empty(n_heads * channels).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 16).log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, T, heads x channels), the log of each decay and the step, both in fp32 at least."""
        step = F.softplus(_widen(x) + self.step_bias)
        log_rate = self.log_rate if self.channels == 1 else self.log_rate.repeat_interleave(self.channels)
        return -_widen(log_rate).exp() * step, step


def _low_rank(d_in: int, rank: int, d_out: int) -> nn.Sequential:
    return nn.Sequential(Linear(d_in, rank, bias=False), Linear(rank, d_out, bias=False))


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _widen(x: Tensor) -> Tensor:
    """Half precision as fp32. What feeds a state needs it, since errors add up along the sequence."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
