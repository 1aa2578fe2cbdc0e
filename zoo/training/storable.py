"""Making sure, before the first step, that a net's checkpoints will open again."""

import warnings
from typing import Any

import torch
from torch import nn

from zoo.components.roles import Decoder, description_of, first_names
from zoo.errors import ZooError
from zoo.kernels.linear import Linear
from zoo.models.build import build, skeleton
from zoo.models.lora import AdaptedLinear, is_of_adapter

_SET_BY_TRAINING = {"training", "used_vocab_size", "start_token", "is_pretrained", "activation_checkpointing"}


def require_decoder(net: nn.Module) -> None:
    if not isinstance(net, Decoder):
        advice = "To compile it, pass the net itself and compile=True." if hasattr(net, "_orig_mod") else ""
        raise ZooError(f"fit takes a zoo.Decoder, not a {type(net).__name__}. {advice}".strip())


def require_rebuildable(net: Decoder) -> None:
    """Refuse a net whose modules or weights are not those that its constructor's arguments give."""
    with torch.random.fork_rng(devices=[]):
        try:
            twin = skeleton(description_of(net))
        except ZooError:  # a part that reads values as it is built needs real tensors
            twin = build(description_of(net))
    ours, theirs = _layout(net), _layout(twin)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise ZooError(
                f"The net's {name} was changed after it was built, so its checkpoints would not load.\n"
                "Choose a registered part through the constructor's slots instead."
            )
    for name, other in twin.named_modules():
        module = net.get_submodule(name)
        for key, value in _plain_attributes(other).items():
            if type(module).__module__.startswith(("zoo.", "torch.")) and getattr(module, key, value) != value:
                place = f"{name}.{key}".removeprefix(".")
                warnings.warn(f"{place} was changed after the net was built. A checkpoint has {value}.", stacklevel=2)


def _layout(net: nn.Module) -> dict[str, Any]:
    """Each module's class and each saved tensor's shape. Tied weights go by the first of their names."""
    layout: dict[str, Any] = {name: type(module) for name, module in net.named_modules()}
    layout |= {name: Linear for name, cls in layout.items() if cls is AdaptedLinear}
    tensors = net.state_dict()
    layout |= {name: (getattr(tensors[name], "shape", None), first) for name, first in first_names(net).items()}
    return {name: entry for name, entry in layout.items() if not is_of_adapter(name)}


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    plain = {key: value for key, value in vars(module).items() if isinstance(value, bool | int | float | str)}
    return {key: value for key, value in plain.items() if key not in _SET_BY_TRAINING and not key.startswith("_")}
