"""Names for parts, and a part as plain data.

A description is `{"class_path": <registered name>, "init_args": {<option>: <plain value or description>}}`. Configs and
checkpoints both hold descriptions, and turning one back into a part looks up names here and imports nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar, cast

from torch import Tensor, nn

from zoo.errors import ZooError, suggest

Description = dict[str, Any]


class Part(nn.Module):
    """The base of the roles, and what a part may declare of itself.

    A declaration names the part's own modules or parameters, such as `"out"`, `"gate.bias"` or `"experts.*.down"`.
    """

    sizes: ClassVar[tuple[str, ...]] = ()  # what a role's constructor takes by position, ahead of its options
    output_projections: tuple[str, ...] | None = None  # which write to the residual stream; by default the last Linear
    keeps_init: tuple[str, ...] = ()  # which the model's `init` leaves as the part made them
    parameter_kinds: Mapping[str, str] = MappingProxyType({})  # a name -> "stacked", "router" or "no_decay"

    def flops(self, seq_len: int) -> float | None:
        """The FLOPs of the forward pass per token, inner parts included. None leaves it to a count of the weights."""
        return None

    def update_buffers(self, total: Tensor) -> None:
        """Called after each optimizer step, with the sum of what the part gave to `context.accumulate`."""
        raise ZooError(f"{type(self).__name__} calls context.accumulate, so it must implement update_buffers(total).")


P = TypeVar("P", bound=Part)

PARTS: dict[str, type[Part]] = {}


def register(cls: type[P]) -> type[P]:
    """Make a part available under its class name, in YAML, on the command line and in checkpoints.

    Example:
        @zoo.register
        class Gate(zoo.FeedForward):
            def __init__(self, d_model: int, d_ff: int, *, slope: float = 1.0) -> None: ...
    """
    if not (isinstance(cls, type) and issubclass(cls, Part)):
        roles = ", ".join(f"zoo.{role.__name__}" for role in Part.__subclasses__())
        raise ZooError(f"{getattr(cls, '__name__', cls)} cannot be registered: it must subclass one of {roles}.")
    if taken := PARTS.get(cls.__name__):
        raise ZooError(f"The name {cls.__name__} is already registered, by {taken.__module__}. Rename your class.")
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    for size, parameter in zip(cls.sizes, parameters, strict=False):
        if parameter.name != size and parameter.default is not parameter.empty:
            raise ZooError(
                f"{cls.__name__} would get {size} as its {parameter.name}. "
                f"Write its constructor as ({', '.join(cls.sizes)}, *, options)."
            )
    PARTS[cls.__name__] = cls
    return cls


def role_of(cls: type[Part]) -> type[Part]:
    return next(base for base in cls.__mro__ if Part in base.__bases__)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("zoo.")


def names(role: type[Part] = Part) -> list[str]:
    return [name for name, cls in PARTS.items() if issubclass(cls, role)]


def find(name: str, role: type[Part] = Part) -> type[Part]:
    if name not in PARTS:
        raise ZooError(
            f"No part named {name} is registered. {suggest(name, names(role))}\n"
            "For a part of your own, pass --plugin FILE_OR_MODULE (in Python, import it first)."
        )
    _require_role(PARTS[name], role)
    return PARTS[name]


def fill(role: type[P], slot: Callable[..., P] | str, *sizes: int) -> P:
    """A fresh part from a slot's factory or registered name. A part of another role is refused."""
    if isinstance(slot, str):
        slot = cast(type[P], find(slot, role))
    if isinstance(slot, nn.Module):
        name = type(slot).__name__
        raise ZooError(f"A slot takes a class, not an instance: pass {name}, or functools.partial({name}, ...).")
    cls = slot.func if isinstance(slot, partial) else slot
    if isinstance(cls, type) and issubclass(cls, Part):
        _require_role(cls, role)
    return slot(*sizes)


def _require_role(cls: type[Part], role: type[Part]) -> None:
    if not issubclass(cls, role):
        raise ZooError(
            f"{cls.__name__} has the role {role_of(cls).__name__}, but this slot takes the role {role.__name__}: "
            f"{', '.join(names(role))}."
        )


def options(cls: type[Part]) -> dict[str, inspect.Parameter]:
    """What a part's constructor takes after its sizes, with whatever `**kwargs` hands on to its base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[: cls.__mro__.index(Part)]:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"], eval_str=True).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            found |= {p.name: p for p in named if p.name not in found and not _is_size(p, parameters, cls)}
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def _is_size(parameter: inspect.Parameter, parameters: list[inspect.Parameter], cls: type[Part]) -> bool:
    return parameter.kind is not parameter.KEYWORD_ONLY and parameters.index(parameter) < len(cls.sizes)


def describe(value: Any) -> Any:
    """A part's class, or a `functools.partial` of one, as a description with every default filled in."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(describe(item) for item in value)
    if type(value) is dict:
        return {key: describe(item) for key, item in value.items()}
    cls, given = (value.func, value.keywords) if isinstance(value, partial) and not value.args else (value, {})
    if not (isinstance(cls, type) and cls in PARTS.values()):
        raise ZooError(
            f"{value!r} cannot be stored in a checkpoint. An option must be a plain value, a class marked with "
            "@zoo.register, or functools.partial of such a class with keywords."
        )
    defaults = {name: p.default for name, p in options(cls).items() if name in given or p.default is not p.empty}
    described = {}
    for name, item in (defaults | given).items():
        is_named_part = isinstance(item, str) and isinstance(defaults.get(name), type)
        try:
            described[name] = describe(find(item) if is_named_part else item)
        except ZooError as error:
            raise ZooError(f"{cls.__name__}, option {name}: {error}") from None
    return {"class_path": cls.__name__, "init_args": described}


def resolve(value: Any) -> Any:
    """The reverse of `describe`: each description becomes a factory."""
    if type(value) in (list, tuple):
        return type(value)(resolve(item) for item in value)
    if not (isinstance(value, dict) and "class_path" in value):
        return value
    cls, given = find(value["class_path"]), value.get("init_args", {})
    known = options(cls)
    for name in given.keys() - known.keys():
        raise ZooError(f"{cls.__name__} has no option {name}. {suggest(name, known)}")
    return partial(cls, **{name: resolve(item) for name, item in given.items()})


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys of the command line: `{"mlp": "MLP", "mlp.bias": True}`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and "class_path" in value:
            flat |= {key: value["class_path"]} | flatten(value.get("init_args", {}), f"{key}.")
        elif isinstance(value, dict):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat
