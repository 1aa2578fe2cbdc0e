"""Long masked attention in tiles: runs of queries, each with the range of keys that they can see.

On the CPU, torch's flash kernel takes one tile at a time. It gives the log of each query's softmax denominator. With
that, a tile's gradients need no second forward pass, and sinks are a correction afterwards.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.masks import Mask, TokenCoords
from zoo.kernels.tracing import autocast_dtype
from zoo.torch_private import torch_has

HAS_FLASH = torch_has(*(f"ops.aten._scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")))

# A small tile computes fewer scores that are then masked, and a large one multiplies faster.
SMALL_TILE, LARGE_TILE = 96, 256
NARROW_WINDOW = 512  # up to which the small tile is the faster

_ALL = slice(None)


def plan(mask: Mask, size: int) -> list[tuple[slice, slice]]:
    """Each tile's queries, at most `size`, and its keys. If it can, a tile ends where a document of all rows does."""
    starts, ends = mask.key_ranges()
    first_keys, key_ends = starts.amin(0).tolist(), ends.amax(0).tolist()
    documents = mask.queries.document
    inner_borders = [] if documents is None else (documents.diff().all(0).nonzero()[:, 0] + 1).tolist()
    borders, tiles, start = [0, *inner_borders, len(first_keys)], [], 0
    while start < borders[-1]:
        border = borders[bisect_right(borders, start + size) - 1]
        end = border if border > start else start + size
        tiles.append((slice(start, end), slice(min(first_keys[start:end]), max(key_ends[start:end]))))
        start = end
    return tiles


def plan_from_shapes(mask: Mask, size: int) -> list[tuple[slice, slice]]:
    """`plan` for keys that are the queries' own. It spares the host a wait, but cannot skip documents."""
    length = mask.queries.slot.size(1)
    is_contiguous = mask.keys.is_token is None  # padding takes up no room in a window, which then spans more slots
    behind = mask.window - 1 if mask.window is not None and is_contiguous else length
    ahead = 0 if mask.keys.in_prefix is None else behind
    bounds = [(start, min(start + size, length)) for start in range(0, length, size)]
    return [(slice(start, end), slice(max(start - behind, 0), min(end + ahead, length))) for start, end in bounds]


def flash_tiles(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, sinks: Tensor | None) -> Tensor:
    """Attention on the CPU with no `score_mod`. Both passes are operators, so torch.compile keeps them whole."""
    q, k, v = (part.to(autocast_dtype(part)).expand(len(q), -1, -1, -1) for part in (q, k, v))
    return _forward(q, k, v, sinks, *mask.queries, *mask.keys, mask.window, scale)[0]


def _biased_tiles(fields: list[Any], dtype: torch.dtype) -> Iterator[tuple[Any, Any, Tensor]]:
    """From a mask's fields, each tile's index into the queries, its index into the keys, and its mask as a bias."""
    whole = Mask(TokenCoords(*fields[:5]), TokenCoords(*fields[5:10]), fields[10])
    size = SMALL_TILE if whole.window is not None and whole.window <= NARROW_WINDOW else LARGE_TILE
    n_layouts = 1 if whole.keys.document is None else len(whole.keys.document)  # rows with documents of their own
    for rows in [_ALL] if n_layouts == 1 else [slice(row, row + 1) for row in range(n_layouts)]:
        mask = whole.part(rows, _ALL, _ALL)
        tiles, runs = plan(mask, size), _runs(mask.keys)
        band = _band(size, max(keys.stop - keys.start for _, keys in tiles), mask.window, dtype)
        for queries, keys in tiles:
            if mask.keys.in_prefix is None and runs[keys.start] == runs[keys.stop - 1]:
                bias = band[queries.start - queries.stop :, keys.start - keys.stop :]
            else:
                bias = torch.where(mask.part(_ALL, queries, keys).dense(), 0.0, -torch.inf).to(dtype)
            yield (rows, _ALL, queries), (rows, _ALL, keys), bias


def _runs(keys: TokenCoords) -> list[int]:
    """For each key, the number of its run: a stretch of one document's tokens, in order and with no padding."""
    follows = (keys.slot.diff() == 1) & (keys.position.diff() == 1)
    if keys.is_token is not None:
        follows = follows & keys.is_token[:, 1:] & keys.is_token[:, :-1]
    if keys.document is not None:
        follows = follows & (keys.document.diff() == 0)
    return F.pad(~follows.all(0), (1, 0)).cumsum(0).tolist()


def _band(n_queries: int, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """The bias within one run whose last tokens are the queries. A slice of it spares a tile the mask's rules."""
    hidden = torch.full((n_queries, n_keys), -torch.inf, dtype=dtype)
    n_earlier = n_keys - n_queries
    future = hidden.triu(n_earlier + 1)
    return future if window is None else future + hidden.tril(n_earlier - window)


# An operator takes no tuples, so the mask travels as its fields.
_INPUTS = """Tensor q, Tensor k, Tensor v, Tensor? sinks,
    Tensor q_slot, Tensor q_position, Tensor? q_is_token, Tensor? q_document, Tensor? q_in_prefix,
    Tensor k_slot, Tensor k_position, Tensor? k_is_token, Tensor? k_document, Tensor? k_in_prefix,
    SymInt? window, float scale"""


def _empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Laid out as (B, T, heads, head_dim), which is how the projections on either side have it."""
    return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=dtype or x.dtype, device=x.device)


def _empty_outputs(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op("zoo::flash_tiles", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    flash, (*mask, scale) = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, fields
    mixed, logsumexp = _empty_outputs(q)
    for queries, keys, bias in _biased_tiles(mask, q.dtype):
        mixed[queries], logsumexp[queries] = flash(q[queries], k[keys], v[keys], attn_mask=bias, scale=scale)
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
    flash_backward, (*mask, scale) = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward, fields
    q_grad = _empty_like(q)
    k_grad, v_grad = (_empty_like(part, logsumexp.dtype).zero_() for part in (k, v))  # sums over tiles, so never bf16
    for queries, keys, bias in _biased_tiles(mask, q.dtype):
        tile = grad[queries], q[queries], k[keys], v[keys], mixed[queries], logsumexp[queries]
        q_grad[queries], k_part, v_part = flash_backward(*tile, 0.0, False, attn_mask=bias, scale=scale)
        k_grad[keys].add_(k_part)
        v_grad[keys].add_(v_part)
    return q_grad, k_grad.to(k.dtype), v_grad.to(v.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    mixed, logsumexp, q, k, v, sinks, *coords = ctx.saved_tensors
    gradients = _backward(grad, mixed, logsumexp, q, k, v, sinks, *coords, ctx.window, ctx.scale)
    sinks_grad = None
    if sinks is not None:  # a sink takes its weight from all values alike
        weights = (sinks.view(-1, 1) - logsumexp).exp()
        sinks_grad = -(weights * (grad * mixed).sum(3, dtype=weights.dtype)).sum((0, 2)).to(sinks.dtype)
    return *gradients, sinks_grad, *[None] * (len(coords) + 2)


_forward.register_autograd(_gradients, setup_context=_save)
_forward.register_fake(_empty_outputs)
_backward.register_fake(lambda grad, mixed, logsumexp, q, k, v, *others: tuple(map(_empty_like, (q, k, v))))
