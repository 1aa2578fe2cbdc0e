"""The one attention core: positions, cache, causality, window, padding and documents."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.components.block_masks import block_mask, uses_flex_attention
from zoo.components.context import Context
from zoo.components.places import cached_places, own_places, with_prefix
from zoo.components.roles import Positions, ScoreMod
from zoo.kernels import flex_attention
from zoo.kernels.attention import fused_attention
from zoo.kernels.masked_attention import masked_attention
from zoo.kernels.masks import Mask, Places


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
    q, k, v, keys = _rotate_and_cache(q, k, v, context, positions, window)
    if expand is not None:
        k, v = expand(k, v)
    bias = None if positions is None else positions.score_mod(q.size(1))
    score_mods = [mod for mod in (score_mod, bias) if mod is not None]

    is_only_causal = keys is None and context.real is None and context.documents is None and window is None
    if is_only_causal and not score_mods and sinks is None:
        if q.size(2) >= k.size(2):  # the kernel's own causal mask aligns top-left, so it needs a square
            return fused_attention(q, k, v, None, True, scale)
        if q.size(2) == 1:
            return fused_attention(q, k, v, None, False, scale)

    queries = own_places(context)
    if keys is None:
        keys = queries if context.cache is None else cached_places(context)
    mask = Mask(queries, with_prefix(keys, k.size(2) - keys.slot.size(1)), window)
    if uses_flex_attention(context) and flex_attention.suits(q, v):
        blocks = block_mask(context, window, k.size(2) - q.size(2))
        return flex_attention.flex_attention(q, k, v, mask, blocks, scale, score_mods, sinks)
    return masked_attention(q, k, v, mask, scale, score_mods, sinks)


def _rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, context: Context, positions: Positions | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor, Places | None]:
    """Also returns the keys' places, without the prefix, unless the keys are those of all tokens so far."""
    if (n_prefix := k.size(2) - q.size(2)) > 0:
        own_k, own_v = k[:, :, n_prefix:], v[:, :, n_prefix:]
        q, own_k, own_v, places = _rotate_and_cache(q, own_k, own_v, context, positions, window)
        return q, torch.cat([k[:, :, :n_prefix], own_k], 2), torch.cat([v[:, :, :n_prefix], own_v], 2), places
    if positions is not None:
        q, k = positions.rotate(q, k, context)
    if context.cache is None:
        return q, k, v, None
    return q, *context.cache.keys_for(k, v, window)
