"""Reading what parts declare of their parameters."""

from collections.abc import Iterable

from torch import nn

from zoo.errors import ZooError, require_choice, suggest
from zoo.patterns import named_by
from zoo.registry import Part


def declared(part: nn.Module, names: Iterable[str]) -> list[nn.Parameter]:
    """The parameters that these names stand for. A module's name stands for all of its parameters."""
    parameters, found = dict(part.named_parameters(remove_duplicate=False)), []
    for name in [names] if isinstance(names, str) else names:
        matches = named_by(name, parameters)
        if not matches:
            raise ZooError(f"{type(part).__name__} declares {name!r}, which it lacks. {suggest(name, parameters)}")
        found += matches
    return found


def parameter_kinds(model: nn.Module) -> dict[nn.Parameter, str]:
    """The kind of each parameter that has one. A part's word counts over that of a part inside it."""
    kinds: dict[nn.Parameter, str] = {}
    for part in reversed([module for module in model.modules() if isinstance(module, Part)]):
        for name, kind in part.parameter_kinds.items():
            require_choice(f"The kind of {type(part).__name__}'s {name}", kind, ("stacked", "router", "no_decay"))
            kinds |= dict.fromkeys(declared(part, [name]), kind)
    return kinds
