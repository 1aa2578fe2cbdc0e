"""FlexAttention's block masks, built once for a model call and shared by its layers."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask

from zoo.components.context import Context
from zoo.components.places import own_places, with_prefix
from zoo.components.roles import Attention
from zoo.kernels import flex_attention
from zoo.kernels.masks import Mask


def uses_flex_attention(context: Context) -> bool:
    return context.cache is None and flex_attention.is_used_for(context.positions)


def prepare_block_masks(blocks: Iterable[nn.Module], context: Context) -> None:
    """Build them for the blocks' windows ahead of the blocks, since a compiled block cannot hand one on to the next."""
    if not uses_flex_attention(context):
        return
    attentions = [module for block in blocks for module in block.modules() if isinstance(module, Attention)]
    stated = [getattr(attention, "window", None) for attention in attentions]
    for window in dict.fromkeys(window for window in stated if window is None or isinstance(window, int)):
        _remember(context, window, 0)


def block_mask(context: Context, window: int | None, n_prefix: int) -> BlockMask:
    """The one that this call has already built, if it fits."""
    if (entry := context.memo.get(("block mask", window, n_prefix))) is not None:
        positions, real, documents, blocks = entry  # a part may have changed its copy of the context
        if positions is context.positions and real is context.real and documents is context.documents:
            return blocks
    if torch.compiler.is_compiling():  # a traced block must not write to its input
        return _build(context, window, n_prefix)
    return _remember(context, window, n_prefix)


def _remember(context: Context, window: int | None, n_prefix: int) -> BlockMask:
    blocks = _build(context, window, n_prefix)
    context.memo["block mask", window, n_prefix] = context.positions, context.real, context.documents, blocks
    return blocks


def _build(context: Context, window: int | None, n_prefix: int) -> BlockMask:
    places = own_places(context)
    return flex_attention.block_mask(Mask(places, with_prefix(places, n_prefix), window))
