"""The one attention core: positions, cache, causality, window, padding and documents."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.context import Context
from zoo.components.roles import Positions, ScoreMod
from zoo.kernels.attention import fused_attention


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: Context,
    *,
    window: int | None = None,
    scale: float | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
    positions: Positions | None = None,
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """Causal attention, from (B, heads, T, head_dim) to the same shape.

    Args:
        q: Queries.
        k: Keys. With fewer heads than `q`, each serves a group of neighbouring query heads. With more than T keys, the
            first ones are a prefix: they stand just before each text's first token, and are neither rotated nor cached.
        v: Values, one for each key.
        context: What the block was given.
        window: How many tokens a query sees, itself included. All by default.
        scale: The factor on the scores, 1 / sqrt(head_dim) by default.
        score_mod: Maps (score, head, q_position, k_position) to a score, after the scale and before the mask.
        sinks: (heads,) scores that join each softmax and have no value.
        positions: This layer's own positions, in place of the model's.
        expand: Turns `k` and `v` into the keys and values after the cache, which so holds only their compressed form.
    """
    positions = context.encoding if positions is None else positions
    q, k, v = _rotate_and_cache(q, k, v, context, positions)
    if expand is not None:
        k, v = expand(k, v)
    bias = None if positions is None else positions.score_mod(q.size(1))
    score_mods = [mod for mod in (score_mod, bias) if mod is not None]
    n_queries, n_keys = q.size(2), k.size(2)
    if score_mods or sinks is not None:
        return _written_out(q, k, v, context, _visible(n_queries, n_keys, window, context), scale, score_mods, sinks)

    is_unmasked = context.real is None and context.documents is None and window is None
    if is_unmasked and n_queries >= n_keys:  # the kernel's own causal mask aligns top-left, so it needs a square
        return fused_attention(q, k, v, None, True, scale)
    mask = None if is_unmasked and n_queries == 1 else _visible(n_queries, n_keys, window, context)
    return fused_attention(q, k, v, mask, False, scale)


def _rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, context: Context, positions: Positions | None
) -> tuple[Tensor, Tensor, Tensor]:
    if (n_prefix := k.size(2) - q.size(2)) > 0:
        q, own_k, own_v = _rotate_and_cache(q, k[:, :, n_prefix:], v[:, :, n_prefix:], context, positions)
        return q, torch.cat([k[:, :, :n_prefix], own_k], 2), torch.cat([v[:, :, :n_prefix], own_v], 2)
    if positions is not None:
        q, k = positions.rotate(q, k, context)
    if context.cache is not None:
        k, v = context.cache.extend(k, v)
    return q, k, v


def _key_positions(n_keys: int, context: Context) -> tuple[Tensor, int]:
    """Each key's position, (B, n_keys) or (1, n_keys), and the length of the prefix, whose positions are negative."""
    positions = context.positions
    if context.real is not None:
        positions = (context.real.cumsum(1) - 1).clamp(min=0)
    elif context.cache is not None:
        positions = torch.arange(context.cache.length, device=positions.device)[None]
    n_prefix = n_keys - positions.size(1)
    prefix = torch.arange(-n_prefix, 0, device=positions.device).expand(len(positions), -1)
    return torch.cat([prefix, positions], 1), n_prefix


def _visible(n_queries: int, n_keys: int, window: int | None, context: Context) -> Tensor:
    """Which keys each query sees, in a shape that broadcasts to (B, heads, n_queries, n_keys)."""
    positions, n_prefix = _key_positions(n_keys, context)
    slots = torch.arange(n_keys, device=positions.device)
    distance = slots[n_keys - n_queries :, None] - slots
    visible = distance >= 0
    if window is not None:  # it counts positions, so padding takes up no room in it
        visible = visible & (positions[:, None, n_keys - n_queries :, None] - positions[:, None, None, :] < window)
    if context.documents is not None:
        same = context.documents[:, None, :, None] == context.documents[:, None, None, :]
        visible = visible & F.pad(same, (n_prefix, 0), value=True)
    if context.real is not None:  # padding sees itself, since a query with no key at all can give NaN
        real = F.pad(context.real, (n_prefix, 0), value=True)
        visible = visible & (real[:, None, None, :] | (distance == 0))
    return visible


def _written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: Context,
    visible: Tensor,
    scale: float | None,
    score_mods: list[ScoreMod],
    sinks: Tensor | None,
) -> Tensor:
    """Attention with its scores in memory, since the fused kernel can neither change them nor add sinks."""
    n_heads, n_queries, head_dim = q.shape[1:]
    k, v = (part.repeat_interleave(n_heads // part.size(1), 1) for part in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (head_dim**-0.5 if scale is None else scale)
    positions, _ = _key_positions(k.size(2), context)
    head = torch.arange(n_heads, device=q.device).view(1, -1, 1, 1)
    for score_mod in score_mods:
        scores = score_mod(scores, head, positions[:, None, -n_queries:, None], positions[:, None, None, :])
    scores = torch.where(visible, scores, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(len(q), -1, n_queries, 1)], -1)
    return scores.softmax(-1)[..., : k.size(2)].to(v.dtype) @ v
