"""Attentions. Each supplies its projections and leaves the rest to `attend`."""

import torch
from torch import Tensor, nn

from zoo.components.attend import attend
from zoo.components.context import Context
from zoo.components.norms import RMSNorm
from zoo.components.roles import Attention, Positions, PositionsSlot
from zoo.errors import ZooError, require_positive
from zoo.kernels.linear import Linear, linear
from zoo.registry import fill, register


@register
class MultiHeadAttention(Attention):
    """Self-attention with the parameters and initial weights of `nn.MultiheadAttention`.

    Args:
        bias: Whether the projections have biases.
    """

    def __init__(self, d_model: int, n_heads: int, *, bias: bool = True) -> None:
        super().__init__()
        self.head_dim = _head_dim(d_model, n_heads)
        self.in_proj_weight = nn.Parameter(torch.empty(3 * d_model, d_model))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * d_model)) if bias else None
        self.out_proj = Linear(d_model, d_model, bias=bias)
        nn.init.xavier_uniform_(self.in_proj_weight)
        if bias:
            nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (-1, self.head_dim))
        q, k, v = (part.transpose(1, 2) for part in heads.chunk(3, dim=2))  # (B, heads, T, head_dim)
        return self.out_proj(attend(q, k, v, context).transpose(1, 2).flatten(2))


@register
class GroupedQueryAttention(Attention):
    """Self-attention in which groups of query heads share a key and value head.

    Args:
        n_kv_heads: Key and value heads; as many as query heads by default.
        head_dim: The size of a head; d_model / n_heads by default.
        qk_norm: Whether each query and key is scaled to unit root mean square.
        window: How many tokens a query sees, itself included; all by default.
        bias: Whether the projections have biases.
        positions: This layer's own positions, in place of the model's.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        *,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        qk_norm: bool = False,
        window: int | None = None,
        bias: bool = False,
        positions: PositionsSlot | None = None,
    ) -> None:
        super().__init__()
        require_positive(n_kv_heads=n_kv_heads, head_dim=head_dim, window=window)
        n_kv_heads = n_kv_heads or n_heads
        if n_heads % n_kv_heads:
            raise ZooError(f"n_heads ({n_heads}) must be divisible by n_kv_heads ({n_kv_heads}).")
        self.heads = [n_heads, n_kv_heads, n_kv_heads]
        self.head_dim = head_dim or _head_dim(d_model, n_heads)
        self.window = window
        self.positions = layer_positions(positions, d_model)
        self.qkv_proj = Linear(d_model, sum(self.heads) * self.head_dim, bias=bias)
        self.qk_norm = RMSNorm(self.head_dim, gain=False) if qk_norm else None
        self.out_proj = Linear(n_heads * self.head_dim, d_model, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = self.qkv_proj(x).unflatten(-1, (-1, self.head_dim))
        q, k, v = (part.transpose(1, 2) for part in heads.split(self.heads, dim=2))  # (B, heads, T, head_dim)
        if self.qk_norm is not None:
            q, k = self.qk_norm(q).to(v.dtype), self.qk_norm(k).to(v.dtype)
        mixed = attend(q, k, v, context, window=self.window, positions=self.positions)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def layer_positions(slot: PositionsSlot | None, d_model: int) -> Positions | None:
    """Positions for one layer. They act on queries, keys or scores, and so need no context length."""
    if slot is None:
        return None
    positions = fill(Positions, slot, d_model, 0)
    if type(positions).embed is not Positions.embed:
        raise ZooError(f"{type(positions).__name__} acts on the embeddings, so set it as the model's positions.")
    return positions


def _head_dim(d_model: int, n_heads: int) -> int:
    if d_model % n_heads:
        raise ZooError(f"d_model ({d_model}) must be divisible by n_heads ({n_heads}). Change one of them.")
    return d_model // n_heads
