"""The same model at another width, and the learning rates that follow from how its matrices grow."""

import re
from functools import partial
from typing import Any

import torch
from torch import nn

from zoo.components.roles import Decoder, factory_of_net, matrix_pieces, parameter_kinds
from zoo.errors import ZooError, locate
from zoo.registry import class_and_options, options
from zoo.seeding import keeping_generators

# The names of the options that grow with a model.
HEAD_COUNT = re.compile(r"n_\w*heads")
_HEAD_SIZE = re.compile(r"d_head|(head|key|value|qk|v|rotary|unrotated)_dim")
_WIDTH = re.compile(r"d_\w+(?<!_multiple)|\w+_dim|\w+_rank")


def option_of(model: Decoder | partial[Decoder], name: str) -> Any:
    """The value of one of the model's options, or None if it has no such option."""
    factory: Any = model if isinstance(model, partial) else factory_of_net(model)
    option = options(factory.func).get(name)
    return option and factory.keywords.get(name, option.default)


def scaled_option(name: str, value: int, factor: float, head_factor: float) -> int:
    """An option's value in a model with `factor` times the width and `head_factor` times the heads."""
    if HEAD_COUNT.fullmatch(name):
        return round(value * head_factor)
    growth = factor / head_factor if _HEAD_SIZE.fullmatch(name) else factor if _WIDTH.fullmatch(name) else 1
    return value if growth == 1 or not value else 2 * max(1, round(value * growth / 2))  # even, for rotary positions


def at_width(net: Decoder, d_model: int, n_heads: int | None = None) -> partial[Decoder]:
    """A factory of the net at other sizes. Other widths and counts of heads that were set change in proportion."""
    sizes = {"d_model": d_model} | ({"n_heads": n_heads} if n_heads else {})
    head_factor = n_heads / option_of(net, "n_heads") if n_heads else 1
    return partial(_scaled(factory_of_net(net), d_model / option_of(net, "d_model"), head_factor), **sizes)


def _scaled(value: Any, factor: float, head_factor: float) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, partial) for item in value):
        return [_scaled(item, factor, head_factor) for item in value]
    cls, given = class_and_options(value)
    if not (isinstance(cls, type) and given):
        return value
    defaults = {name: option.default for name, option in options(cls).items()}

    def scaled(name: str, item: Any) -> Any:
        if type(item) is int and item != defaults.get(name):
            return scaled_option(name, item, factor, head_factor)
        return _scaled(item, factor, head_factor)

    return partial(cls, **{name: scaled(name, item) for name, item in given.items()})


def width_scales(net: Decoder, trained: nn.Module, base_width: int | None) -> dict[nn.Parameter, tuple[float, float]]:
    """The factors on Adam's rate and on Muon's, for each matrix of `trained` whose fan-in grows with the net's width.

    The shapes of a net with twice the width and twice the heads tell which those are. A matrix that this net lacks,
    such as an adapter or an objective's own, counts if its fan-in is at least d_model.
    """
    if not base_width or (d_model := option_of(net, "d_model")) == base_width:
        return {}
    wide = skeleton_of(at_width(net, 2 * d_model, 2 * (option_of(net, "n_heads") or 0)))
    wide_shapes, share, scales = _shapes(wide), base_width / d_model, {}
    for name, (rows, fan_in) in _shapes(trained).items():
        wide_rows, wide_fan_in = wide_shapes.get(name, (2 * rows, 2 * fan_in if fan_in >= d_model else fan_in))
        if wide_fan_in > 1.4 * fan_in:
            # Muon's step should scale as sqrt(rows / fan_in), but Muon clamps that factor at 1. For a matrix whose
            # rows do not grow, such as one head, the rate makes up the difference.
            aspect = rows / fan_in
            for_muon = 1.0 if wide_rows > 1.4 * rows else (max(share, aspect) / max(1, aspect)) ** 0.5
            scales[name] = share, for_muon
    return {weight: scales[name] for name, weight in trained.named_parameters() if name in scales}


def _shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The rows and the fan-in of each matrix. Of one that has pieces, the first piece's rows count."""
    kinds, pieces, shapes = parameter_kinds(model), matrix_pieces(model), {}
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            shape = weight.shape[-2:] if kinds.get(weight) == "stacked" else weight.shape
            shapes[name] = pieces.get(weight, shape)[0], max(1, shape[1:].numel())
    return shapes


@keeping_generators()
def skeleton_of(factory: partial[Decoder]) -> Decoder:
    """The net's shapes, if possible with no memory behind them."""
    try:
        with torch.device("meta"):
            return factory()
    except Exception:  # a part that reads values as it is built needs real tensors
        try:
            return factory()
        except Exception as error:
            raise ZooError(f"model.base_width needs a model that can be built wider.\n{locate(error):.300}") from error
