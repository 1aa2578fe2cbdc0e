"""The parts of Gemma 4, from "Gemma 4 Technical Report" (Gemma Team, 2026)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.components.attention import GroupedQueryAttention
from zoo.components.block_variants import SandwichDecoderBlock
from zoo.components.context import Context
from zoo.components.experts import MixtureOfExperts
from zoo.components.norms import LayerNorm, RMSNorm
from zoo.components.roles import FeedForward, FeedForwardSlot, Norm, NormSlot
from zoo.components.routers import SoftmaxRouter
from zoo.errors import ZooError, require_positive
from zoo.kernels.linear import Linear
from zoo.registry import build_part, register


@register
class Gemma4DecoderBlock(SandwichDecoderBlock):
    """The sandwich block with a third branch, in which the stream gates the token's embedding for this layer.

    The buffer `output_scale` multiplies the block's output. It starts at 1; only published weights hold another value.

    Args:
        d_layer_embedding: The width of that embedding, which the GPT makes. None leaves the branch out.
        experts: A second feed-forward network beside the first. It reads the stream with no norm before it.
        d_ff_multiple: This layer's hidden width, as a multiple of the model's `d_ff`.
    """

    output_scale: Tensor

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        d_ff: int,
        *,
        norm: NormSlot = LayerNorm,
        d_layer_embedding: int | None = 16,
        experts: FeedForwardSlot | None = None,
        d_ff_multiple: int = 1,
        **parts: Any,
    ) -> None:
        require_positive(d_layer_embedding=d_layer_embedding, d_ff_multiple=d_ff_multiple)
        super().__init__(d_model, n_heads, d_ff_multiple * d_ff, norm=norm, **parts)
        self.d_layer_embedding = d_layer_embedding
        self.experts = build_part(FeedForward, experts, d_model, d_ff) if experts else None
        if experts:
            self.dense_norm, self.experts_norm = build_part(Norm, norm, d_model), build_part(Norm, norm, d_model)
        if d_layer_embedding:
            self.embedding_gate = Linear(d_model, d_layer_embedding, bias=False)
            self.embedding_proj = Linear(d_layer_embedding, d_model, bias=False)
            self.embedding_out_norm = build_part(Norm, norm, d_model)
        self.register_buffer("output_scale", torch.ones(1))

    def _transform(self, x: Tensor, context: Context) -> Tensor:
        x = super()._transform(x, context)
        if self.d_layer_embedding:
            if (embedding := context.shared.get("layer embedding")) is None:
                raise ZooError("Only a GPT makes embeddings for its layers. Elsewhere, set d_layer_embedding to None.")
            gated = self.embedding_proj(F.gelu(self.embedding_gate(x), approximate="tanh") * embedding)
            x = x + self.dropout(context.call(self.embedding_out_norm, gated.to(x.dtype)))
        return x * self.output_scale.to(x.dtype)

    def _feed_forward(self, x: Tensor, context: Context) -> Tensor:
        dense = super()._feed_forward(x, context)
        if self.experts is None:
            return dense
        sparse = context.call(self.experts, x).to(x.dtype)
        return context.call(self.dense_norm, dense) + context.call(self.experts_norm, sparse)


@register
class ValueNormAttention(GroupedQueryAttention):
    """Scales each value to unit root mean square, as in Gemma 4.

    Args:
        tie_values: Whether one projection gives both keys and values. Their norms and the rotation still differ.
        eps: Added to a value's mean square.
    """

    def __init__(
        self, d_model: int, n_heads: int, *, tie_values: bool = False, eps: float = 1e-6, **options: Any
    ) -> None:
        super().__init__(d_model, n_heads, **options)
        self.tie_values = tie_values
        self.v_norm = RMSNorm(self.head_dim, gain=False, eps=eps)
        if tie_values:
            self._project_only([n_heads, self.n_kv_heads])

    def _project_only(self, heads: list[int]) -> None:
        """Leave the values out of `qkv_proj`, or the keys too."""
        self.heads, has_bias = heads, self.qkv_proj.bias is not None
        self.qkv_proj = Linear(self.qkv_proj.in_features, sum(heads) * self.head_dim, bias=has_bias)

    def _project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None, Tensor | None]:
        heads = self._split_heads(x)
        q, k = self._normalise(self.q_norm, heads[0], context), self._normalise(self.k_norm, heads[1], context)
        v = self.v_norm(heads[1 if self.tie_values else 2]).to(q.dtype)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


@register
class SharedKVAttention(ValueNormAttention):
    """Offers its keys and values to later layers, or reuses an earlier layer's and so adds nothing to the cache.

    From "You Only Cache Once" (Sun et al., 2024), as Gemma 4 has it.

    Args:
        reuse: Whether this layer has only queries. It then reads the last offer with its window and head size.
    """

    def __init__(self, d_model: int, n_heads: int, *, reuse: bool = False, **options: Any) -> None:
        super().__init__(d_model, n_heads, **options)
        self.reuse = reuse
        if reuse:
            self._project_only([n_heads])
            self.k_norm = None

    def _project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self.reuse:
            return super()._project(x, context)
        return self._normalise(self.q_norm, self._split_heads(x)[0], context).transpose(1, 2), None, None

    def _mix(self, x: Tensor, context: Context, **more: Any) -> Tensor:
        return super()._mix(x, context, shared=f"window {self.window}, head_dim {self.head_dim}", **more)


@register
class NormedMixtureOfExperts(MixtureOfExperts):
    """Gemma 4's experts: gated by GELU, and with a norm of their own that the router's input does not pass.

    Args:
        eps: That of the norm.
    """

    def __init__(self, d_model: int, d_ff: int, *, eps: float = 1e-6, **options: Any) -> None:
        super().__init__(d_model, d_ff, **options)
        self.norm = RMSNorm(d_model, eps=eps)

    def _routed(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return super()._routed(self.norm(x), weights, chosen)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.gelu(gate, approximate="tanh") * up


@register
class NormedSoftmaxRouter(SoftmaxRouter):
    """Gemma 4's router: a norm of its own before the scores, and a learned factor on each expert's weight.

    Args:
        eps: That of the norm.
    """

    def __init__(self, d_model: int, n_experts: int, top_k: int, *, eps: float = 1e-6, **options: Any) -> None:
        super().__init__(d_model, n_experts, top_k, **options)
        self.norm = RMSNorm(d_model, eps=eps)
        self.expert_scales = nn.Parameter(torch.ones(n_experts))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        weights, chosen = super().forward(self.norm(x) * x.size(-1) ** -0.5, context)
        return weights * self.expert_scales.expand(*x.shape[:2], -1).gather(-1, chosen), chosen
