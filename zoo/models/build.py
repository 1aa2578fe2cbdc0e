"""Building a model from its description: with fresh weights, with stored ones, or with none."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from zoo.components.roles import Decoder
from zoo.errors import ZooError, locate
from zoo.registry import Description, find, resolve

_LAYER_BYTES = 20_000  # of the Python objects of a layer, however small its weights


def build(description: Description) -> Decoder:
    """A model with fresh weights."""
    require_room(description, advice="Lower d_model, n_layers or another size under model.net.")
    return _construct(description)


def build_empty(description: Description, dtype: torch.dtype = torch.float32) -> Decoder:
    """A model whose parameters are yet to be filled. They never take up memory in another dtype."""

    def recast(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dtype is torch.float32 is not dtype:
            parameter.data = torch.empty_like(parameter, dtype=dtype)

    require_room(description, dtype)
    with torch.random.fork_rng(devices=[]), _SkipDraws(), register_module_parameter_registration_hook(recast):
        net = _construct(description)
    return net if dtype is torch.float32 else net.to(dtype)  # its buffers too


def build_with_weights(
    description: Description, weights: dict[str, Tensor], dtype: torch.dtype = torch.float32
) -> Decoder:
    net = build_empty(description, dtype)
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


def require_room(description: Description, dtype: torch.dtype = torch.float32, advice: str = "") -> None:
    """Refuse a model whose weights alone exceed this machine's memory."""
    depth = description.get("init_args", {}).get("n_layers")
    needed = weight_bytes(description) * dtype.itemsize // 4 + (_LAYER_BYTES * depth if isinstance(depth, int) else 0)
    present = psutil.virtual_memory().total
    if needed > present:
        if not advice and dtype is torch.float32 and needed / 2 < present:
            advice = "In bfloat16 they take half."
        raise ZooError(
            f"The model's weights alone need {needed / 1e9:,.1f} GB, and this machine has {present / 1e9:,.1f} GB of "
            f"memory. {advice}".rstrip()
        )


def weight_bytes(description: Description) -> int:
    """In fp32. It is 0 for a model that cannot be built without values, or at all: building it will tell."""
    options = description.get("init_args", {})
    depth, pattern = options.get("n_layers"), options.get("blocks")
    sample = 12 * (len(pattern) if isinstance(pattern, list) and pattern else 1)
    if isinstance(depth, int) and depth > max(1024, 2 * sample):  # even a skeleton of millions of layers takes too long
        one, two = (weight_bytes(description | {"init_args": options | {"n_layers": n}}) for n in (sample, 2 * sample))
        return one + (two - one) * (depth - sample) // sample
    try:
        return sum(parameter.nbytes for parameter in skeleton(description).parameters())
    except ZooError as error:
        if "overflow" in str(error).lower():
            raise ZooError("The model's weights need more than 9 billion GB. Lower its sizes.") from None
        return 0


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
        name = getattr(func, "__name__", "")
        if name == "any" and len(args) == 1 and isinstance(args[0], nn.Parameter):  # `initialise` looks for zeros
            return torch.tensor(True)
        if name in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)
