"""Attention on queries, keys and values that are ready: the choice of a path, and the paths made of plain torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.hardware import native_bf16
from zoo.kernels import flex_attention, linear, tiles
from zoo.kernels.masks import Mask, Rules, ScoreMod, TokenCoords
from zoo.kernels.recompute import recomputed
from zoo.kernels.scores import Scores
from zoo.kernels.tracing import (
    autocast_dtype,
    cuda_capability,
    eager_on_cpu,
    has_values,
    is_decoding_on_cpu,
    must_not_branch,
    never_compiled,
    planned_device,
    runs_while_tracing,
)

# Up to this many tokens, a mask or the scores of all pairs take little memory, and one call is the fastest.
CPU_SHORT, GPU_SHORT = 512, 4096
# Over all rows and heads, a layer keeps at most this many scores, or entries of a mask. Either is about 130 MB.
MAX_SCORES, MAX_MASK = 2**24, 2**26
CPU_TILE, GPU_TILE = 128, 1024  # the most queries at a time in `_recomputed_tiles`
MIN_TILE, TILE_SCORES = 64, 2**26  # it takes fewer queries where a tile would have more scores than this
_PRODUCT_QUERIES = 128  # at a time in `causal_products`
_NATIVE_BF16 = native_bf16(torch.device("cpu"))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    scale: float | None = None,
    score_mods: Sequence[ScoreMod] = (),
    sinks: Tensor | None = None,
    memo: dict[Any, Any] | None = None,
    rules: Rules | None = None,
) -> Tensor:
    """`plain_attention` on the path that suits the input, equal to it up to rounding.

    No mask means causality alone. That takes no `score_mods`, `sinks` or `rules`, and one query or as many as there
    are keys. FlexAttention is used only with a `memo`, in which it keeps its block masks.
    """
    if mask is None and q.is_mps and q.size(2) > 1:  # where `is_causal` leaks (pytorch/pytorch#195910)
        slots = torch.arange(q.size(2), device=q.device)[None]
        mask = Mask(TokenCoords(slots, slots), TokenCoords(slots, slots))
    if mask is not None and memo is not None and rules is None and flex_attention.suits(q, v):
        return flex_attention.flex_attention(q, k, v, mask, _scale(q, scale), score_mods, sinks, memo)
    writes_scores = bool(score_mods) or sinks is not None or rules is not None
    writes_scores = writes_scores or q.is_mps  # where training has no fused kernel
    if mask is not None and (_is_long(q, k) or _is_too_large(q, k, mask, writes_scores)):
        if planned_device(q):  # tiles keep what the fused kernel keeps
            mixed = _fused(q, k, v, None, scale, is_causal=False)
            return F.pad(mixed, (0, len(rules.losses))) if rules is not None and rules.losses else mixed
        if q.is_cpu and tiles.HAS_FLASH and not score_mods and rules is None:
            return tiles.flash_tiles(*_one_width(q, k, v), mask, _scale(q, scale), sinks)[..., : v.size(3)]
        return _recomputed_tiles(q, k, v, mask, writes_scores, scale, score_mods, sinks, rules)
    if mask is None and _suits_products(q, k, v):
        return causal_products(q, k, v, _scale(q, scale))
    if is_decoding_on_cpu(q) and q.size(2) == 1 and not score_mods and sinks is None and rules is None:
        return _one_query(q, k, v, mask, _scale(q, scale))
    return plain_attention(q, k, v, mask, scale, score_mods, sinks, rules)


def full_attention(q: Tensor, k: Tensor, v: Tensor, is_token: Tensor | None, scale: float | None) -> Tensor:
    """Every query sees every key but padding, (B, n_keys). A row of padding alone gives zeros."""
    if is_token is None:
        return _fused(q, k, v, None, scale, is_causal=False)
    is_token = is_token[:, None, None]
    has_keys = is_token.any(3, keepdim=True)
    return _fused(q, k, v, is_token | ~has_keys, scale, is_causal=False) * has_keys


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    scale: float | None = None,
    score_mods: Sequence[ScoreMod] = (),
    sinks: Tensor | None = None,
    rules: Rules | None = None,
) -> Tensor:
    """All queries and keys at once. Under a mask, its memory grows with n_queries x n_keys."""
    if mask is None or (not score_mods and sinks is None and rules is None):  # which the fused kernel cannot do
        return _fused(q, k, v, None if mask is None else mask.dense(), scale, is_causal=mask is None)
    k, v = _ungrouped(k, v, q.size(1))
    return Scores(q, k, mask, scale, score_mods, sinks, rules).mix(v)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, is_causal: bool) -> Tensor:
    """`F.scaled_dot_product_attention`, with the inputs in a form that its fused kernels take."""
    if q.size(3) != v.size(3) and _is_long(q, k):
        return _fused(*_one_width(q, k, v), mask, _scale(q, scale), is_causal)[..., : v.size(3)]
    grouped = k.size(1) != q.size(1)
    if grouped and q.size(2) == 1:  # as one head's queries, a group reads its keys once
        batch, heads, _, head_dim = q.shape
        groups = q.reshape(batch, k.size(1), -1, head_dim)
        return _sdpa(groups, k, v, mask, scale=scale).reshape(batch, heads, 1, -1)
    if grouped and q.is_cuda and not _suits_cuda_flash(q, v, mask):  # the other fused kernel takes no groups
        (k, v), grouped = _ungrouped(k, v, q.size(1)), False
    if is_causal and q.size(2) >= k.size(2):  # a branch, since under tracing the comparison is no plain bool
        return _sdpa(q, k, v, None, is_causal=True, scale=scale, enable_gqa=grouped)
    return _sdpa(q, k, v, mask, scale=scale, enable_gqa=grouped)


def _suits_cuda_flash(q: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    is_half = autocast_dtype(q) in (torch.float16, torch.bfloat16)
    return mask is None and is_half and q.size(3) == v.size(3) <= 256 and cuda_capability(q.device) >= 8


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False, **options: Any) -> Tensor:
    """`F.scaled_dot_product_attention`, with cuDNN for plain causal training alone.

    torch prefers it on Hopper and Blackwell. Under a mask it can give NaN gradients (pytorch/pytorch#196678). And it
    plans anew for each number of keys, which in decoding is at every token.
    """
    if not q.is_cuda or (is_causal and q.requires_grad) or must_not_branch():
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, **options)
    with _without_cudnn():
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, **options)


def _without_cudnn() -> AbstractContextManager:
    return sdpa_kernel([getattr(SDPBackend, name) for name in _backends_but_cudnn()])


@runs_while_tracing
def _backends_but_cudnn() -> tuple[str, ...]:
    """Those that the user has left on. The plain one stands in if there is none."""
    cuda = torch.backends.cuda
    is_on = {
        "FLASH_ATTENTION": cuda.flash_sdp_enabled(),
        "EFFICIENT_ATTENTION": cuda.mem_efficient_sdp_enabled(),
        "MATH": cuda.math_sdp_enabled(),
    }
    return tuple(name for name in is_on if is_on[name]) or ("MATH",)


@never_compiled  # the shapes depend on the data
def _recomputed_tiles(q: Tensor, k: Tensor, v: Tensor, mask: Mask, writes_scores: bool, *options: Any) -> Tensor:
    """The plain path on one tile at a time, computed again in the backward pass. It runs on any device.

    Autograd does the rest, so gradients also reach the sinks and whatever a `score_mod` closes over.
    """
    if not has_values(q):
        return plain_attention(q, k, v, mask, *options)
    scale, score_mods, sinks, rules = options
    size = CPU_TILE if q.is_cpu else GPU_TILE
    while writes_scores and size > MIN_TILE and q.size(0) * q.size(1) * size * k.size(2) > TILE_SCORES:
        size //= 2
    has_own_keys = mask.keys.slot is mask.queries.slot  # no cached or leading ones
    plan = tiles.plan_from_shapes(mask, size) if has_own_keys and not q.is_cpu else tiles.plan(mask, size)
    # A slice's gradient is as large as the whole tensor, so the tiles join pieces instead.
    q_pieces = q.split([queries.stop - queries.start for queries, _ in plan], 2)
    k_pieces, v_pieces = k.split(size, 2), v.split(size, 2)

    def attend(q_piece: Tensor, queries: slice, keys: slice) -> Tensor:
        first, end = keys.start // size, (keys.stop + size - 1) // size
        keys = slice(first * size, end * size)
        tile_mask, tile_rules = mask.part(slice(None), queries, keys), rules and rules.part(queries, keys)
        tile_k, tile_v = torch.cat(k_pieces[first:end], 2), torch.cat(v_pieces[first:end], 2)
        return plain_attention(q_piece, tile_k, tile_v, tile_mask, scale, score_mods, sinks, tile_rules)

    pairs = zip(q_pieces, plan, strict=True)
    return torch.cat([recomputed(attend, q_piece, *tile) for q_piece, tile in pairs], 2)


def _suits_products(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """In bf16 on AMD processors, the fused kernel's backward pass takes several times as long as oneDNN's products."""
    if not (linear.FAST_CPU and _NATIVE_BF16 and eager_on_cpu(q, k, v) and torch.backends.mkldnn.enabled):
        return False
    return q.dtype is torch.bfloat16 and q.requires_grad and q.size(2) == k.size(2) <= CPU_SHORT


def causal_products(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention as two batched products, for sequences so short that the scores can be kept."""
    batch, heads = q.shape[:2]
    q, k, v = (part.flatten(0, 1) for part in (q, *_ungrouped(k, v, heads)))  # (B x heads, T, head_dim)
    outputs, end = [], 0
    for queries in q.split(_PRODUCT_QUERIES, 1):
        start, end = end, end + queries.size(1)
        future = q.new_full((end - start, end), -torch.inf).triu(start + 1)
        outputs.append(torch.baddbmm(future, queries, k[:, :end].mT, alpha=scale).softmax(-1) @ v[:, :end])
    return torch.cat(outputs, 1).unflatten(0, (batch, heads))


def _one_query(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float) -> Tensor:
    """Attention for one query a row, as sums that the compiler fuses with the rest of the block."""
    wide = torch.promote_types(q.dtype, torch.float32)
    groups = _stored(q.to(wide)).unflatten(1, (k.size(1), -1))  # (B, key heads, group, 1, head_dim)
    scores = (groups * k[:, :, None].to(wide)).sum(-1) * scale
    if mask is not None:
        scores = scores + _stored(torch.where(mask.dense(), 0.0, -torch.inf))
    mixed = (_stored(scores.softmax(-1))[..., None] * v[:, :, None].to(wide)).sum(-2)
    return mixed.flatten(1, 2)[:, :, None].to(q.dtype)


def _stored(x: Tensor) -> Tensor:
    """Makes the compiler write `x` out. It would otherwise compute it again at each use: a rotation for every key."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _is_long(q: Tensor, k: Tensor) -> bool:
    """Whether there are too many pairs of a query and a key to hold a number for each."""
    short = CPU_SHORT if q.is_cpu else GPU_SHORT
    return not must_not_branch() and q.size(2) > short // 8 and q.size(2) * k.size(2) > short**2


def _is_too_large(q: Tensor, k: Tensor, mask: Mask, writes_scores: bool) -> bool:
    """Whether the rows and heads of a short input together would keep too much."""
    if must_not_branch() or q.size(2) <= MIN_TILE:
        return False
    n_pairs = q.size(2) * k.size(2)
    if writes_scores:
        return q.size(0) * q.size(1) * n_pairs > MAX_SCORES
    n_rows = max(field.size(0) for field in (*mask.queries, *mask.keys) if field is not None)
    return n_rows * n_pairs > MAX_MASK


def _scale(q: Tensor, scale: float | None) -> float:
    return q.size(3) ** -0.5 if scale is None else scale


def _ungrouped(k: Tensor, v: Tensor, n_heads: int) -> tuple[Tensor, Tensor]:
    """The keys and values with a head for each query head."""
    group = n_heads // k.size(1)
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def _one_width(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad the three with zeros to one width, and make their channels adjacent. The flash kernel needs both."""
    width = max(q.size(3), v.size(3))
    parts = [part if part.size(3) == width else F.pad(part, (0, width - part.size(3))) for part in (q, k, v)]
    q, k, v = (part if part.stride(3) == 1 else part.contiguous() for part in parts)
    return q, k, v
