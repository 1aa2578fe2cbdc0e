"""Building a model from its description: with fresh weights, with stored ones, or with none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo.components.roles import Decoder
from zoo.errors import ZooError, locate
from zoo.registry import Description, find, resolve


def build(description: Description) -> Decoder:
    """A model with fresh weights, once they are known to fit into memory."""
    import psutil  # only training needs it

    needed, present = weight_bytes(description), psutil.virtual_memory().total
    if needed > present:
        raise ZooError(
            f"The model's weights alone need {needed / 1e9:,.1f} GB, and this machine has {present / 1e9:,.1f} GB of "
            "memory. Lower d_model, n_layers or another size under model.net."
        )
    return _construct(description)


def build_with_weights(description: Description, weights: dict[str, Tensor]) -> Decoder:
    with torch.random.fork_rng(devices=[]), _SkipDraws():
        net = _construct(description)
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()
        raise ZooError(
            f"The stored weights do not fit the model. Has its config, or a part's code, changed?\n{first:.300}"
        ) from None
    return net


def skeleton(description: Description) -> Decoder:
    """The model on the meta device: its shapes, with no memory behind them."""
    with torch.device("meta"), _SkipDraws():
        return _construct(description)


def weight_bytes(description: Description) -> int:
    options = description["init_args"]
    depth = options.get("n_layers")
    if isinstance(depth, int) and depth > 1024:  # even a skeleton of millions of layers takes too long
        half, whole = (weight_bytes(description | {"init_args": options | {"n_layers": n}}) for n in (120, 240))
        return whole + (whole - half) * (depth - 240) // 120
    try:
        return sum(parameter.nbytes for parameter in skeleton(description).parameters())
    except ZooError as error:
        if "overflow" in str(error).lower():
            raise ZooError("The model's weights need more than 9 billion GB. Lower its sizes.") from None
        if "meta" in str(error).lower():  # a part that reads values as it is built cannot be weighed beforehand
            return 0
        raise


def _construct(description: Description) -> Decoder:
    find(description["class_path"], Decoder)
    factory = resolve(description)
    try:
        return factory()
    except ZooError:
        raise
    except Exception as error:
        raise ZooError(f"The model could not be built.\n{locate(error):.500}") from error


class _SkipDraws(TorchFunctionMode):
    """Leaves out the random initialisation of parameters that are about to be overwritten, or have no storage."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)
