"""The model in which a part, or a piece of a user's own model, is checked."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.components.block import CrossDecoderBlock, TransformerDecoderBlock
from zoo.components.head import Head
from zoo.components.positions import NoPositions, RotaryPositions
from zoo.components.roles import Attention, Block, Decoder, FeedForward, MemoryAttention, Norm, Positions
from zoo.errors import ZooError
from zoo.models.gpt import GPT
from zoo.models.transformer import Transformer, memory_width
from zoo.registry import PARTS, Part, is_built_in, options, role_of, slot_role

_SIZES: dict[str, Any] = {"vocab_size": 64, "d_model": 64, "n_heads": 4, "n_layers": 2}

# For each role, the part that holds it and the name of the slot. Those of other roles are looked up in the registry.
_HOLDERS: dict[type, tuple[type[Part], str]] = {
    Positions: (GPT, "positions"),
    Block: (GPT, "block"),
    Attention: (TransformerDecoderBlock, "attn"),
    MemoryAttention: (CrossDecoderBlock, "cross_attn"),
    FeedForward: (TransformerDecoderBlock, "mlp"),
    Norm: (TransformerDecoderBlock, "norm"),
}


class Host(Decoder):
    """Lets the checks call a `Transformer` on tokens, and gives a model with cross-attention a memory.

    Args:
        body: A `Transformer` or a `GPT`.
        causal: False for a body that serves only as an encoder.
    """

    memory: Tensor

    def __init__(self, body: Transformer, causal: bool = True) -> None:
        super().__init__()
        self.body, self.causal = body, causal
        self.context_length, self.d_model, self.d_memory = body.context_length, body.d_model, body.d_memory
        self.vocab_size = getattr(body, "vocab_size", _SIZES["vocab_size"])
        if not isinstance(body, GPT):
            self.embedding, self.head = nn.Embedding(self.vocab_size, body.d_model), Head(body.d_model, self.vocab_size)
        self.register_buffer("memory", torch.randn(1, 5, body.d_memory or 1))

    @property
    def activation_checkpointing(self) -> bool:
        return self.body.activation_checkpointing

    @activation_checkpointing.setter
    def activation_checkpointing(self, is_on: bool) -> None:
        self.body.activation_checkpointing = is_on

    def forward(self, tokens: Tensor, targets: Tensor | None = None, **masks: Any) -> Tensor:
        masks.setdefault("causal", self.causal)
        if self.d_memory:
            masks.setdefault("memory", self.memory.expand(len(tokens), -1, -1))
        if isinstance(self.body, GPT):
            return self.body(tokens, targets, **masks)
        return self.head(self.body(self.embedding(tokens), **masks), targets)


def bodies_in(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost of zoo's models and blocks within any module, with their names there."""
    if isinstance(module, Decoder | Transformer | Block):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from bodies_in(child, f"{name}.{child_name}".removeprefix("."))


def as_decoder(body: Any, causal: bool = True) -> Decoder:
    """A model that the checks can call, around a `Decoder`, a `Transformer` or a block. It shares their weights."""
    if isinstance(body, Block):
        block, d_model = body, getattr(body, "d_model", body._width)
        if not isinstance(d_model, int):
            raise ZooError(f"The width of {type(block).__name__} is unknown. Give it an attribute d_model.")
        body = Transformer(d_model, 1, 1, 320, d_ff=1, positions=NoPositions)
        body.blocks[0], body.d_memory = block, memory_width(block, d_model)
    is_ready = isinstance(body, Decoder) and causal and not getattr(body, "d_memory", None)
    return body if is_ready or not isinstance(body, Transformer) else Host(body, causal)


def host(part: Any) -> partial[Any]:
    """A small model that holds the part."""
    cls = getattr(part, "func", part)
    holders = _holders(cls)
    if issubclass(cls, Attention):
        neighbours = {"positions": RotaryPositions}
    else:
        neighbours = {"norm": part} if issubclass(cls, Norm) else {}
    for holder, slot in holders:
        part = partial(holder, **{slot: part})
    model = getattr(part, "func", part)
    sizes = _SIZES | {"context_length": 320 if is_built_in(cls) else 1024}
    sizes = {name: size for name, size in sizes.items() if name in options(model)}
    return partial(model, **sizes | neighbours | getattr(part, "keywords", {}))


def slot_of(cls: type) -> str:
    """The setting that names the part in its host, such as `model.net.block.mlp`."""
    return ".".join(["model.net", *(slot for _, slot in reversed(_holders(cls)))])


def _holders(cls: Any) -> list[tuple[type[Part], str]]:
    """The parts around this one with their slots, from the innermost to the model."""
    is_part = isinstance(cls, type) and issubclass(cls, Part)
    if not is_part and cls not in PARTS.values():
        raise ZooError(
            "zoo.check takes a part's name or class, a functools.partial of the class, or a module with blocks."
        )
    holders = _holders_of_role(role_of(cls), set()) if is_part else None
    if holders is None:
        raise ZooError(
            f"{cls.__name__} is not a part of the model, so it cannot be checked: no model or part has a slot for it.\n"
            "To try an optimizer, a schedule or an objective, train with it for a few steps."
        )
    return holders


def _holders_of_role(role: type, tried: set[type]) -> list[tuple[type[Part], str]] | None:
    if role is Decoder:
        return []
    for holder, slot in [_HOLDERS[role]] if role in _HOLDERS else _slots_for(role):
        if role_of(holder) not in tried and (rest := _holders_of_role(role_of(holder), tried | {role})) is not None:
            return [(holder, slot), *rest]
    return None


def _slots_for(role: type) -> list[tuple[type[Part], str]]:
    parts = [cls for cls in PARTS.values() if issubclass(cls, Part)]
    return [(cls, name) for cls in parts for name, one in options(cls).items() if slot_role(one.annotation) is role]
