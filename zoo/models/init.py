"""Initial weights for a stack of blocks."""

import math
from typing import Literal, get_args

import torch
from torch import nn

from zoo.components.attention import MultiHeadAttention
from zoo.components.roles import Attention, FeedForward
from zoo.errors import require_choice

Init = Literal["gpt2", "zero", "torch"]


@torch.no_grad()
def initialise(net: nn.Module, init: Init, blocks: nn.ModuleList, head: nn.Linear, tied: bool) -> None:
    """Draw the weights of the model's embeddings and linear layers, in users' parts too.

    - `gpt2`: N(0, 0.02), shrunk with depth where a layer writes to the residual stream; zero biases.
    - `zero`: as `torch`, but the layers that write to the stream, and an untied head, start at zero.
    - `torch`: each module keeps the weights that it gave itself.

    Bare parameters, and weights that a part has set to zero, always stay as they are.
    """
    require_choice("init", init, get_args(Init))
    if init == "zero":
        for layer in _stream_writers(blocks, head.in_features) + ([] if tied else [head]):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
    if init == "gpt2":
        writers = set(_stream_writers(blocks, head.in_features))
        for module in net.modules():
            if isinstance(module, MultiHeadAttention):
                nn.init.normal_(module.in_proj_weight, std=0.02)
            elif isinstance(module, nn.Linear | nn.Embedding) and (module.weight.is_meta or module.weight.any()):
                nn.init.normal_(module.weight, std=0.02 / math.sqrt(2 * len(blocks)) if module in writers else 0.02)
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)
    elif tied:  # an embedding's own N(0, 1) would give logits in the tens
        nn.init.normal_(head.weight, std=head.in_features**-0.5)


def _stream_writers(blocks: nn.ModuleList, d_model: int) -> list[nn.Linear]:
    """The last linear layer of each attention and feed-forward network that has d_model outputs."""
    writers = []
    for part in blocks.modules():
        if isinstance(part, Attention | FeedForward):
            writers += [m for m in part.modules() if isinstance(m, nn.Linear) and m.out_features == d_model][-1:]
    return writers
