"""Where the queries and keys of one attention stand, which is all that its mask depends on."""

import torch
import torch.nn.functional as F

from zoo.components.context import Context
from zoo.kernels.masks import Places


def own_places(context: Context) -> Places:
    """Those of this call's tokens."""
    length = context.positions.size(1)
    slots = torch.arange(length, device=context.positions.device)[None]
    if context.cache is not None:
        slots = slots + context.cache.start
    return Places(slots, context.positions, context.attention_mask, context.documents)


def cached_places(context: Context) -> Places:
    """Those of all tokens so far."""
    assert context.cache is not None
    slots = torch.arange(context.cache.length, device=context.positions.device)[None]
    if context.real is None:
        return Places(slots, slots)
    return Places(slots, (context.real.cumsum(1) - 1).clamp(min=0), context.real)


def with_prefix(keys: Places, n_prefix: int) -> Places:
    """The places of `n_prefix` real keys that stand just before the first token, and then of `keys`."""
    if n_prefix == 0:
        return keys
    before = torch.arange(-n_prefix, 0, device=keys.slot.device)
    slot, position = (torch.cat([before.expand(len(own), -1), own], 1) for own in (keys.slot, keys.position))
    real = None if keys.real is None else F.pad(keys.real, (n_prefix, 0), value=True)
    document = None if keys.document is None else F.pad(keys.document, (n_prefix, 0))
    return Places(slot, position, real, document)
