"""The roles a part can play. A part subclasses one, takes the role's sizes by position and its options by keyword."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from zoo.errors import ZooError
from zoo.registry import Description, Part, describe, options

if TYPE_CHECKING:
    from zoo.components.context import Context


class Block(Part):
    """One layer. `forward(x, context)` maps (B, T, d_model) to the same shape."""

    sizes = ("d_model", "n_heads", "d_ff")


class Attention(Part):
    """Mixes positions. `forward(x, context)` maps (B, T, d_model) to the same shape, through `zoo.attend`."""

    sizes = ("d_model", "n_heads")


class FeedForward(Part):
    """Transforms each position on its own. `forward(x)` maps (B, T, d_model) to the same shape."""

    sizes = ("d_model", "d_ff")


class Norm(Part):
    """Normalises each position on its own. `forward(x)` maps (B, T, d_model) to the same shape."""

    sizes = ("d_model",)


class Positions(Part):
    """Tells the model where each token stands. `context.positions` holds the places, as (B, T) or (1, T) integers."""

    sizes = ("d_model", "context_length")

    def __init__(self, d_model: int = 0, context_length: int = 0) -> None:
        super().__init__()

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and cls.embed is Positions.embed and cls.rotate is Positions.rotate:
            raise ZooError(f"Nothing would call {cls.__name__}.forward. Positions implement embed, rotate or both.")

    def embed(self, x: Tensor, context: Context) -> Tensor:
        """Act on the token embeddings, (B, T, d_model)."""
        return x

    def rotate(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Act on one layer's queries and keys, (B, heads, T, head_dim)."""
        return q, k


class Decoder(Part):
    """A whole model. `forward(tokens)` gives logits, and `forward(tokens, targets=...)` the mean loss.

    A target of -100 is left out of the loss. A decoder whose `forward` also takes the keywords of `zoo.GPT.forward`
    gets cached, batched generation and document masks.
    """

    context_length: int
    # Set when the model meets its tokenizer, in `zoo.load` or in training:
    used_vocab_size: int | None = None  # ids from here up only round the vocabulary up, and are never sampled
    start_token: int | None = None  # what an empty prompt starts from
    _call: partial[Self]  # as it was made; FSDP2 changes an instance's class

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_call"] = partial(cls, *args, **kwargs)
        return self


def description_of(net: Decoder) -> Description:
    """The description from which `registry.resolve` builds this model again."""
    cls: Any = net._call.func
    positional = [name for name, option in options(cls).items() if option.kind is not option.KEYWORD_ONLY]
    return describe(partial(cls, **dict(zip(positional, net._call.args, strict=False)), **net._call.keywords))


def accepts(net: Decoder, *keywords: str) -> bool:
    parameters = inspect.signature(net.forward).parameters
    return set(keywords) <= parameters.keys() or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


# A slot holds a factory, not a part, so that every layer gets a fresh one.
BlockSlot = Callable[[int, int, int], Block]
AttentionSlot = Callable[[int, int], Attention]
FeedForwardSlot = Callable[[int, int], FeedForward]
NormSlot = Callable[[int], Norm]
PositionsSlot = Callable[[int, int], Positions]
