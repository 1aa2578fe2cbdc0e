"""Building a model from its description, and making sure that a model still matches its description."""

import copy
import dis
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from zoo.components.roles import Decoder, description_of, first_names
from zoo.deferred import is_deferring
from zoo.errors import ZooError, locate
from zoo.models.lora import PLAIN_CLASSES, is_of_adapter
from zoo.models.width import option_of
from zoo.registry import Description, find, resolve
from zoo.seeding import keeping_generators
from zoo.values import plain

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


def skeleton(description: Description, device: str = "meta") -> Decoder:
    """The model on the meta device: its shapes, with no memory behind them. Fake tensors take another `device`."""
    with torch.device(device), _SkipDraws():
        return _construct(description)


def with_few_layers(factory: partial[Decoder]) -> partial[Decoder]:
    """The same model with one layer for each kind of block, but with two at least if it has that many."""
    n_layers = option_of(factory, "n_layers")
    if not isinstance(n_layers, int):
        return factory
    kinds = list({repr(block): block for block in option_of(factory, "blocks") or ()}.values())
    return partial(factory, n_layers=min(n_layers, max(len(kinds), 2)), **{"blocks": kinds} if kinds else {})


@keeping_generators()
def shallow_twin(body: Any) -> Any:
    """A model with few layers that stands in for a deep `Decoder` or `Transformer`, which may not fit in memory."""
    if not isinstance(body, Decoder):  # it keeps no record of its options, so it is copied and not built again
        twin = copy.deepcopy(body)
        twin.blocks = nn.ModuleList({repr(block): block for block in twin.blocks}.values())
        return twin
    twin = with_few_layers(resolve(description_of(body)))()
    twin.used_vocab_size = body.used_vocab_size
    return twin


def require_matches_description(net: Decoder, hooks_count: bool = False) -> None:
    """Refuse a net whose modules or options were changed after it was built: it would open again as another model.

    The values of its weights do not count, nor do LoRA adapters. Forward hooks count only with `hooks_count`.
    """
    description = description_of(net)
    with keeping_generators():
        try:
            twin = skeleton(description)
        except ZooError:  # a part that reads values as it is built needs real tensors
            twin = build(description)
    ours, described = _layout(net), _layout(twin)
    changed = [name for name in ours | described if ours.get(name) != described.get(name)]
    if changed := changed or _changed_options(net, twin):
        raise ZooError(
            f"The net's {changed[0] or 'class'} was changed after it was built, so it would open again as another "
            "model.\nBuild it with the parts and options that you want, then copy the weights with load_state_dict."
        )
    for name, module in net.named_modules() if hooks_count else ():
        if _n_hooks(module) != _n_hooks(twin.get_submodule(name)):
            raise ZooError(f"The {name or 'net'} has a forward hook, which cannot be saved. Remove the hook first.")


def _n_hooks(module: nn.Module) -> int:
    """Those that zoo and torch leave behind after training do not change the model."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return sum(not str(getattr(hook, "__module__", "")).startswith(("zoo.", "torch.")) for hook in hooks)


def _layout(net: nn.Module) -> dict[str, Any]:
    """Each module's class and each saved tensor's shape. Tied weights go by the first of their names."""
    layout: dict[str, Any] = {name: PLAIN_CLASSES.get(type(one), type(one)) for name, one in net.named_modules()}
    tensors = net.state_dict()
    layout |= {name: (getattr(tensors[name], "shape", None), first) for name, first in first_names(net).items()}
    return {name: entry for name, entry in layout.items() if not is_of_adapter(name)}


def _changed_options(net: nn.Module, twin: nn.Module) -> list[str]:
    """The public attributes that differ between two nets of one layout, apart from those that change in normal use."""
    free = {"training", "activation_checkpointing", *vars(Decoder), *_set_by_methods(twin)}
    return [
        f"{path}.{name}".removeprefix(".")
        for path, module in twin.named_modules()
        for name, value in vars(net.get_submodule(path)).items()
        if name not in free and not name.startswith("_") and _differs(value, getattr(module, name, value))
    ]


def _set_by_methods(net: nn.Module) -> set[str]:
    """The attributes that users' parts assign outside their constructors: state, such as a count of calls."""
    classes = {base for module in net.modules() for base in type(module).__mro__}
    own = [cls for cls in classes if not cls.__module__.startswith(("zoo.", "torch."))]
    methods = [inspect.unwrap(method) for cls in own for method in vars(cls).values() if inspect.isfunction(method)]
    steps = [step for method in methods if method.__name__ != "__init__" for step in dis.get_instructions(method)]
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _differs(value: Any, built: Any) -> bool:
    """Compare plain values and functions. Tensors, other objects and lists that start empty are no options."""
    if isinstance(built, bool | int | float | str | None):
        value = plain(value)
        return isinstance(value, Tensor) or (value != built and repr(value) != repr(built))  # nan is not equal to nan
    if inspect.isroutine(built):  # each constructor call makes its own closures and bound methods
        return getattr(value, "__code__", value) != getattr(built, "__code__", built)
    if isinstance(built, tuple | list) and built:
        return not isinstance(value, tuple | list) or len(value) != len(built) or any(map(_differs, value, built))
    return False


def require_room(description: Description, dtype: torch.dtype = torch.float32, advice: str = "") -> None:
    """Refuse a model whose weights alone exceed this machine's memory."""
    depth = description.get("init_args", {}).get("n_layers")
    needed = 0 if is_deferring() else weight_bytes(description) * dtype.itemsize // 4
    needed += _LAYER_BYTES * depth if isinstance(depth, int) else 0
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
