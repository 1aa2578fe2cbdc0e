"""Long masked attention on the CPU: torch's flash kernel on one tile at a time, forward and backward.

The kernel gives the log of each query's softmax denominator. With that, a tile's gradients need no second forward pass,
and sinks are a correction afterwards. Both passes are operators, so torch.compile keeps them whole in its graph.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.attention import fusable, scale_of
from zoo.kernels.masks import Mask, Places
from zoo.kernels.tiles import tiles

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def flash_tiles(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, sinks: Tensor | None) -> Tensor:
    """`dense_attention` without `score_mods`, equal to it up to rounding."""
    if torch.is_autocast_enabled("cpu") and q.dtype is not torch.float64:
        q, k, v = (part.to(torch.get_autocast_dtype("cpu")) for part in (q, k, v))
    k, v = (part.expand(len(q), -1, -1, -1) for part in (k, v))
    mixed, _ = _forward(*fusable(q, k, v), sinks, *mask.queries, *mask.keys, mask.window, scale_of(q, scale))
    return mixed if mixed.size(3) == v.size(3) else mixed[..., : v.size(3)]


# An operator takes no tuples, so the mask travels as its fields.
_INPUTS = """Tensor q, Tensor k, Tensor v, Tensor? sinks,
    Tensor q_slot, Tensor q_position, Tensor? q_real, Tensor? q_document,
    Tensor k_slot, Tensor k_position, Tensor? k_real, Tensor? k_document, SymInt? window, float scale"""


def _mask_and_scale(fields: tuple[Any, ...]) -> tuple[Mask, float]:
    *places, window, scale = fields
    return Mask(Places(*places[:4]), Places(*places[4:]), window), scale


def _empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Laid out as (B, T, heads, head_dim), which is how the projections on either side have it."""
    return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=dtype or x.dtype, device=x.device)


def _empty_outputs(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op("zoo::flash_tiles", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    mask, scale = _mask_and_scale(fields)
    mixed, logsumexp = _empty_outputs(q)
    for queries, keys, bias in tiles(mask, q.dtype):
        mixed[queries], logsumexp[queries] = _flash(q[queries], k[keys], v[keys], attn_mask=bias, scale=scale)
    if sinks is not None:
        sinks = sinks.view(-1, 1).to(logsumexp.dtype)
        mixed *= (logsumexp - sinks).sigmoid()[..., None]
        logsumexp = logsumexp.logaddexp(sinks)
    return mixed, logsumexp


@torch.library.custom_op(
    "zoo::flash_tiles_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor mixed, Tensor logsumexp, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
)
def _backward(
    grad: Tensor, mixed: Tensor, logsumexp: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor, Tensor]:
    mask, scale = _mask_and_scale(fields)
    q_grad = _empty_like(q)
    k_grad, v_grad = (_empty_like(part, logsumexp.dtype).zero_() for part in (k, v))  # sums over tiles, so never bf16
    for queries, keys, bias in tiles(mask, q.dtype):
        tile = grad[queries], q[queries], k[keys], v[keys], mixed[queries], logsumexp[queries]
        q_grad[queries], k_part, v_part = _flash_backward(*tile, 0.0, False, attn_mask=bias, scale=scale)
        k_grad[keys].add_(k_part)
        v_grad[keys].add_(v_part)
    return q_grad, k_grad.to(k.dtype), v_grad.to(v.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    mixed, logsumexp, q, k, v, sinks, *places = ctx.saved_tensors
    gradients = _backward(grad, mixed, logsumexp, q, k, v, sinks, *places, ctx.window, ctx.scale)
    sinks_grad = None
    if sinks is not None:  # a sink takes its weight from all values alike
        weights = (sinks.view(-1, 1) - logsumexp).exp()
        sinks_grad = -(weights * (grad * mixed).sum(3, dtype=weights.dtype)).sum((0, 2)).to(sinks.dtype)
    return *gradients, sinks_grad, *[None] * (len(places) + 2)


_forward.register_autograd(_gradients, setup_context=_save)
_forward.register_fake(_empty_outputs)
_backward.register_fake(lambda grad, mixed, logsumexp, q, k, v, *others: tuple(map(_empty_like, (q, k, v))))
