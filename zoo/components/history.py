"""What came just before each position, for parts that look back a few tokens without attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.context import Context


def look_back(x: Tensor, context: Context, count: int) -> list[Tensor]:
    """`x`, (B, T, C), as it was 1, 2, ..., `count` real tokens earlier: from the cache too; zero before the text."""
    length, seen = x.size(1), x
    if context.cache is not None:  # which keeps it as one head's keys, with no values
        seen = context.cache.extend(x[:, None], x[:, None, :, :0])[0][:, 0]
    distances = range(1, count + 1)
    if context.real is not None:
        slots = context.real.byte().argsort(dim=1, descending=True, stable=True)  # of the real tokens, in order
        wanted = (slots.gather(1, (context.positions - back).clamp(min=0)) for back in distances)
        earlier = [torch.take_along_dim(seen, slot[..., None], 1) for slot in wanted]
    else:
        seen = F.pad(seen[:, -length - count :], (0, 0, count, 0))
        earlier = [seen[:, -length - back : -back] for back in distances]
        if context.documents is None:
            return earlier
    return [part * (context.positions >= back)[..., None] for back, part in zip(distances, earlier, strict=True)]
