"""A decoder block whose attention and feed-forward network also read the last few positions directly."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.components.block import TransformerDecoderBlock
from zoo.components.context import Context
from zoo.components.recurrence import convolve
from zoo.errors import require_within
from zoo.registry import register


@register
class ConvDecoderBlock(TransformerDecoderBlock):
    """The decoder block with a short causal convolution, channel by channel, after each norm.

    Attention then need not spend heads on the neighbouring tokens.

    Args:
        kernel_size: The positions that a convolution reads, its own included.
    """

    def __init__(self, d_model: int, n_heads: int, d_ff: int, *, kernel_size: int = 4, **parts: Any) -> None:
        super().__init__(d_model, n_heads, d_ff, **parts)
        require_within(2, 65, kernel_size=kernel_size)
        self.conv1, self.conv2 = ShortConv(d_model, kernel_size), ShortConv(d_model, kernel_size)

    def forward(self, x: Tensor, context: Context | None = None, *, attention_mask: Tensor | None = None) -> Tensor:
        context = self._context(x, context, attention_mask)
        mixed = self.conv1(context.call(self.ln1, x), context)
        x = x + self.dropout(self.attn(mixed, context))
        mixed = self.conv2(context.call(self.ln2, x), context)
        return x + self.dropout(context.call(self.mlp, mixed))


class ShortConv(nn.Module):
    """Starts as the identity. Its weights are a vector for each distance, which keeps them from Muon and from decay."""

    def __init__(self, d_model: int, kernel_size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.full((d_model,), float(back == 0)) for back in range(kernel_size))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return convolve(x, torch.stack(list(self.weights)[::-1], 1), None, context)
