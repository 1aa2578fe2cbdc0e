"""Which parameters get which update rule, rate and decay."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from zoo.errors import ZooError
from zoo.patterns import named_by

Scales = Mapping[nn.Parameter, float]


def parameter_groups(
    net: nn.Module,
    muon_modules: Iterable[nn.Module],
    lr: float,
    muon_lr: float,
    embedding_lr: float,
    decay: float,
    *,
    declared: Mapping[nn.Parameter, str] | None = None,
    lr_scales: Scales | None = None,
    decay_scales: Scales | None = None,
) -> list[dict[str, Any]]:
    """Put every trainable parameter in exactly one group.

    Muon takes the matrices in `muon_modules`, with those `declared` as stacked and without routers. An embedding that
    doubles as the head counts as a plain matrix. Only matrices decay.
    """
    settings = {
        "muon": (muon_lr, decay),
        "embeddings": (embedding_lr, 0.0),
        "matrices": (lr, decay),
        "vectors": (lr, 0.0),
    }
    kinds, members = _kinds(net, muon_modules, declared or {}), dict[tuple[str, float, float, bool], list[Any]]()
    for name, parameter in net.named_parameters():
        if parameter.requires_grad:
            key = kinds[parameter], (lr_scales or {}).get(parameter, 1.0), (decay_scales or {}).get(parameter, 1.0)
            is_scalar = parameter.dim() == 0  # a group of their own, since FSDP2 leaves them whole
            members.setdefault((*key, is_scalar), []).append((name, parameter))

    groups = []
    for group in sorted(members, key=lambda key: (list(settings).index(key[0]), key[1:] != (1, 1, False))):
        kind, lr_scale, decay_scale, _ = group
        rate, weight_decay = settings[kind][0] * lr_scale, settings[kind][1] * decay_scale
        groups.append(
            {"params": members[group], "name": kind, "lr": rate, "peak_lr": rate, "weight_decay": weight_decay}
        )
    return groups


def _kinds(
    net: nn.Module, muon_modules: Iterable[nn.Module], declared: Mapping[nn.Parameter, str]
) -> dict[nn.Parameter, str]:
    tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
    tables -= {module.weight for module in net.modules() if isinstance(module, nn.Linear)}
    hidden = {parameter for module in muon_modules for parameter in module.parameters()}

    def kind(parameter: nn.Parameter) -> str:
        stated = declared.get(parameter)
        if parameter in tables:
            return "embeddings"
        if parameter.dim() < 2 or stated == "no_decay":
            return "vectors"
        is_for_muon = stated == "stacked" or (parameter.dim() == 2 and stated != "router")
        return "muon" if is_for_muon and parameter in hidden else "matrices"

    return {parameter: kind(parameter) for parameter in net.parameters()}


def matching(net: nn.Module, pattern: str, setting: str) -> set[nn.Parameter]:
    """The parameters that a pattern such as `blocks.0.*` names. A module's name stands for all of its parameters."""
    named = dict(net.named_parameters(remove_duplicate=False))
    found = set(named_by(pattern, named))
    if not found:
        examples = ", ".join(list(named)[:: max(1, len(named) // 3)][:4])
        raise ZooError(f"{setting}: no parameter matches {pattern!r}. They have names such as {examples}.")
    return found


def scales(net: nn.Module, by_pattern: Mapping[str, float] | None, setting: str) -> Scales:
    """Each parameter's factor: the product over the patterns that name it."""
    factors: dict[nn.Parameter, float] = {}
    for pattern, factor in (by_pattern or {}).items():
        factors |= {parameter: factors.get(parameter, 1.0) * factor for parameter in matching(net, pattern, setting)}
    return factors
