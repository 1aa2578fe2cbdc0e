"""From the `model.net.*` settings to a model's description.

jsonargparse checks each value against the constructor's annotation. It does not do the merging, because it hands the
old part's defaults to a new one: choosing RMSNorm would silently keep LayerNorm's bias.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from zoo import registry
from zoo.cli.settings import Setting
from zoo.cli.yaml_files import parse_yaml
from zoo.components.roles import Decoder
from zoo.errors import ZooError, suggest
from zoo.registry import Description, Part

KEY = "model.net"


def is_net(setting: Setting) -> bool:
    return setting.key == KEY or setting.key.startswith(f"{KEY}.")


def describe_net(settings: Iterable[Setting], base: Description | None = None) -> Description:
    """The settings applied in turn to `base`, a GPT by default, with every default filled in."""
    net = base or {"class_path": "GPT", "init_args": {}}
    for setting in filter(is_net, settings):
        inner = setting.key.removeprefix(KEY).removeprefix(".")
        try:
            net = _overlay(net, {inner: setting.value} if inner else setting.value, Decoder, KEY)
        except ZooError as error:
            raise ZooError(f"{setting.source}: {error}".removeprefix(": ")) from None
    return registry.describe(registry.resolve(net))


def with_vocabulary(net: Description, vocab_size: int) -> Description:
    if "vocab_size" not in registry.options(registry.find(net["class_path"])):
        return net
    return net | {"init_args": {"vocab_size": vocab_size} | net["init_args"]}


def _overlay(part: Description | None, change: Any, role: type[Part], key: str) -> Description:
    """`change` is a name, or a mapping of options that may hold a `class_path` and may nest them in `init_args`."""
    if isinstance(change, str):
        change = parse_yaml(change, key) if change.startswith("{") else {"class_path": change}
    if not isinstance(change, dict) or not isinstance(change.get("init_args", {}), dict):
        raise ZooError(f"{key} takes a part's name or its options, not {change!r}.")
    given = {str(name).removeprefix("init_args."): value for name, value in change.items()}
    given |= given.pop("init_args", {})
    old_name = part["class_path"] if part else registry.names(role)[0]
    try:
        cls = registry.find(str(given.pop("class_path", old_name)).rpartition(".")[2], role)
    except ZooError as error:
        raise ZooError(f"{key}: {error}") from None

    known = registry.options(cls)
    # Another part starts from its own defaults. Another model keeps the sizes and parts that it also has.
    keeps = part and (cls.__name__ == old_name or role is Decoder)
    chosen = {name: value for name, value in part["init_args"].items() if name in known} if part and keeps else {}
    if given.get("blocks") not in (None, "null"):  # it overrides a block from an earlier config
        chosen.pop("block", None)
    for path, value in given.items():
        name, _, inner = str(path).partition(".")
        if name not in known:
            raise ZooError(f"{key}: {cls.__name__} has no option {name}. {suggest(name, known)}")
        current = chosen.get(name, known[name].default)
        chosen[name] = _value(known[name], current, {inner: value} if inner else value, f"{key}.{name}")
    return {"class_path": cls.__name__, "init_args": chosen}


def _value(option: inspect.Parameter, current: Any, value: Any, key: str) -> Any:
    role = slot_role(option.annotation) or slot_role(option.default)
    if role is None or (value in (None, "null") and option.default is None):
        return _checked(option, None if role else value, key)
    if get_origin(option.annotation) is not Callable and "list[" in str(option.annotation):
        items = parse_yaml(value, key) if isinstance(value, str) else value
        if not isinstance(items, list):
            raise ZooError(f"{key} takes a whole list of parts, such as [{{attn: GroupedQueryAttention}}, {{}}].")
        return [_overlay(None, item, role, f"{key}.{index}") for index, item in enumerate(items)]
    if not isinstance(current, dict):
        current = None if current is option.empty else registry.describe(current)
    return _overlay(current, value, role, key)


def slot_role(annotation: Any) -> type[Part] | None:
    """The role that an annotation such as `Callable[[int], Norm]`, or a list of those, calls for."""
    if isinstance(annotation, type) and issubclass(annotation, Part):
        return registry.role_of(annotation)
    return next(filter(None, map(slot_role, get_args(annotation))), None)


def _checked(option: inspect.Parameter, value: Any, key: str) -> Any:
    kind = option.annotation
    if kind is option.empty:
        kind = Any if option.default in (None, option.empty) else type(option.default)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    try:
        checked = parser.parse_object({"value": value}).value
    except ArgumentError:
        checked = math.nan
    is_missing = checked is None and option.default is not None and type(None) not in get_args(kind)
    if is_missing or (isinstance(checked, float) and not math.isfinite(checked)):
        wanted = "a finite number" if kind is float else inspect.formatannotation(kind)
        raise ZooError(f"{key} must be {wanted}, not {value!r}.")
    return checked
