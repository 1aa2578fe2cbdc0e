"""From the settings under `model.net`, `model.optimizer` and the like to descriptions of parts.

jsonargparse checks each value against the constructor's annotation. It does not do the merging, because it hands the
old part's defaults to a new one: choosing RMSNorm would silently keep LayerNorm's bias.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser
from torch.optim import Optimizer

from zoo import registry
from zoo.cli.settings import Setting
from zoo.cli.yaml_files import parse_yaml
from zoo.components.roles import Decoder
from zoo.errors import ZooError, suggest
from zoo.objectives import Objective
from zoo.optim.optimizers import OURS
from zoo.optim.schedules import Schedule
from zoo.registry import Description, slot_role

KEY = "model.net"
_RECIPE: dict[str, tuple[type, str]] = {  # each key's role and default
    "model.optimizer": (Optimizer, "muon"),
    "model.schedule": (Schedule, "WarmupStableDecay"),
    "model.objective": (Objective, "NextToken"),
}


def is_net(setting: Setting) -> bool:
    return _is_under(setting, KEY)


def is_part(setting: Setting) -> bool:
    """Whether the registry, and not LightningCLI, reads this setting."""
    return any(_is_under(setting, key) for key in (KEY, *_RECIPE))


def _is_under(setting: Setting, key: str) -> bool:
    return setting.key == key or setting.key.startswith(f"{key}.")


def describe_net(settings: Iterable[Setting], base: Description | None = None) -> Description:
    """The settings applied in turn to `base`, a GPT by default, with every default filled in."""
    net = base or {"class_path": "GPT", "init_args": {}}
    for setting in filter(is_net, settings):
        net = _apply(setting, net, Decoder, KEY)
    return registry.describe(registry.resolve(net))


def describe_recipe(settings: list[Setting]) -> dict[str, Description | str]:
    """The optimizer, the schedule and the objective, as arguments of `LanguageModel`."""
    recipe = {}
    for key, (role, default) in _RECIPE.items():
        part: Any = default if default in OURS else {"class_path": default, "init_args": {}}
        for setting in (setting for setting in settings if _is_under(setting, key)):
            is_ours = role is Optimizer and setting.key == key and setting.value in OURS
            part = setting.value if is_ours else _apply(setting, part, role, key)
        recipe[key.removeprefix("model.")] = part if part in OURS else registry.describe(registry.resolve(part))
    return recipe


def _apply(setting: Setting, part: Any, role: type, key: str) -> Description:
    inner = setting.key.removeprefix(key).removeprefix(".")
    try:
        return _overlay(part, {inner: setting.value} if inner else setting.value, role, key)
    except ZooError as error:
        raise ZooError(f"{setting.source}: {error}".removeprefix(": ")) from None


def with_vocabulary(net: Description, vocab_size: int) -> Description:
    if "vocab_size" not in registry.options(registry.find(net["class_path"])):
        return net
    return net | {"init_args": {"vocab_size": vocab_size} | net["init_args"]}


def _overlay(part: Any, change: Any, role: type, key: str) -> Description:
    """`change` is a name, or a mapping of options that may hold a `class_path` and may nest them in `init_args`."""
    if isinstance(change, str):
        change = parse_yaml(change, key) if change.startswith("{") else {"class_path": change}
    if not isinstance(change, dict) or not isinstance(change.get("init_args", {}), dict):
        raise ZooError(f"{key} takes a part's name or its options, not {change!r}.")
    given = {str(name).removeprefix("init_args."): value for name, value in change.items()}
    given |= given.pop("init_args", {})
    if part in OURS:
        if "class_path" not in given:
            raise ZooError(f"{key} is {part}, which takes model.betas and model.momentum. Or name another one first.")
        part = None
    old_name = part["class_path"] if part else registry.names(role)[0]
    new_name = str(given.pop("class_path", old_name))
    new_name = new_name if new_name in registry.PARTS else new_name.rpartition(".")[2]
    try:
        cls = registry.find(new_name, role)
    except ZooError as error:
        others = f" There are also {' and '.join(OURS)}." if role is Optimizer else ""
        raise ZooError(f"{key}: {error}{others}") from None

    known = registry.options(cls)
    # Another part starts from its own defaults. Another model keeps the sizes and parts that it also has.
    keeps = part and (new_name == old_name or role is Decoder)
    chosen = {name: value for name, value in part["init_args"].items() if name in known} if part and keeps else {}
    if given.get("blocks") not in (None, "null"):  # it overrides a block from an earlier config
        chosen.pop("block", None)
    for path, value in given.items():
        name, _, inner = str(path).partition(".")
        if name in registry.keywords(cls).keys() - known.keys():
            raise ZooError(f"{key}: set model.{name}, which {cls.__name__} is given.")
        if name not in known:
            raise ZooError(f"{key}: {cls.__name__} has no option {name}. {suggest(name, known)}")
        current = chosen.get(name, known[name].default)
        chosen[name] = _value(known[name], current, {inner: value} if inner else value, f"{key}.{name}")
    return {"class_path": new_name, "init_args": chosen}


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
