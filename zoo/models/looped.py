"""A GPT that goes through its blocks several times."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from zoo.errors import require_positive
from zoo.models.gpt import GPT
from zoo.registry import register


@register
class LoopedGPT(GPT):
    """A few blocks applied several times: the depth of n_layers x n_loops with the weights of n_layers.

    Args:
        n_loops: How often the input goes through the stack.
    """

    def __init__(self, *args: Any, n_loops: int = 2, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive(n_loops=n_loops)
        self.n_loops = n_loops

    def layers(self) -> Iterable[nn.Module]:
        return list(self.blocks) * self.n_loops
