"""The parameter groups that an optimizer gets: each holds one kind of parameter, at one rate and decay."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from zoo.errors import ZooError
from zoo.patterns import named_by

Kinds = Mapping[nn.Parameter, str]

_LIKE_VECTORS = ("embeddings", "vectors")  # these kinds get no weight decay, and their rates do not scale with width


def parameter_groups(
    net: nn.Module,
    kinds: Kinds,
    settings: Mapping[str, Any],
    pieces: Mapping[nn.Parameter, list[int]],
    width_scales: Mapping[nn.Parameter, tuple[float, float]],
) -> list[dict[str, Any]]:
    """Put every trainable parameter in exactly one group.

    Args:
        net: What is trained.
        kinds: As `classify` gives them.
        settings: Those of a LanguageModel.
        pieces: The rows of each piece, for the matrices that hold several.
        width_scales: The factors that `base_width` puts on Adam's rate and on Muon's, where they are not 1.
    """
    lr_scales = scales(net, settings["lr_scales"], "model.lr_scales")
    decay_scales = scales(net, settings["decay_scales"], "model.decay_scales")
    members = defaultdict(list)
    for name, param in net.named_parameters():
        if param.requires_grad:
            is_scalar = param.dim() == 0  # a group of their own, since FSDP2 leaves them whole
            by_width = (1.0, 1.0) if kinds[param] in _LIKE_VECTORS else width_scales.get(param, (1.0, 1.0))
            by_width = by_width if kinds[param] == "hidden" else (by_width[0], 1.0)
            key = kinds[param], lr_scales.get(param, 1.0), decay_scales.get(param, 1.0), is_scalar, by_width
            members[key].append((name, param))

    groups, seen = [], Counter[str]()
    for key in sorted(members, key=_group_order):
        kind, lr_scale, decay_scale, _, (width_scale, muon_width_scale) = key
        rate = (settings["embedding_lr"] or settings["lr"]) if kind == "embeddings" else settings["lr"]
        decay = 0.0 if kind in _LIKE_VECTORS else settings["weight_decay"]
        seen[kind] += 1
        groups.append(
            {
                "params": members[key],
                "param_kind": kind,
                "name": kind if seen[kind] == 1 else f"{kind}-{seen[kind]}",  # LearningRateMonitor needs it unique
                "lr": rate * lr_scale * width_scale,
                "lr_scale": lr_scale,  # for an optimizer that gives this kind a rate of its own
                "width_scale": width_scale,
                "muon_width_scale": muon_width_scale,
                "weight_decay": decay * decay_scale,
                "pieces": [pieces.get(param) for _, param in members[key]],
            }
        )
    return groups


def _group_order(key: tuple[str, float, float, bool, tuple[float, float]]) -> tuple[int, bool, bool]:
    """Embeddings, matrices, then vectors. Unscaled groups lead, since the first group's rate is the one logged."""
    return {"embeddings": 0, "vectors": 2}.get(key[0], 1), key[1:4] != (1, 1, False), key[4][1] != 1


def classify(net: nn.Module, blocks: Iterable[nn.Module], head: nn.Module | None, declared: Kinds) -> Kinds:
    """The kind of each parameter, as docs/recipe.md lists them. `declared` is what parts say of their own."""
    tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
    tables -= {module.weight for module in net.modules() if isinstance(module, nn.Linear)}  # tied to the head
    in_blocks = {param for block in blocks for param in block.parameters()}
    in_head = set(head.parameters() if head else ())

    def kind(param: nn.Parameter) -> str:
        if param in tables:
            return "embeddings"
        if param.dim() < 2 or declared.get(param) == "no_decay":
            return "vectors"
        if declared.get(param) == "router":
            return "routers"
        if param in in_blocks and (param.dim() == 2 or declared.get(param) == "stacked"):
            return "hidden"
        return "head" if param in in_head else "matrices"

    return {param: kind(param) for param in net.parameters()}


def matching(net: nn.Module, pattern: str, setting: str) -> set[nn.Parameter]:
    """The parameters that a pattern such as `blocks.0.*` names. A module's name stands for all of its parameters."""
    named = dict(net.named_parameters(remove_duplicate=False))
    found = set(named_by(pattern, named))
    if not found:
        examples = ", ".join(list(named)[:: max(1, len(named) // 3)][:4])
        raise ZooError(f"{setting}: no parameter matches {pattern!r}. They have names such as {examples}.")
    return found


def scales(net: nn.Module, by_pattern: Mapping[str, float] | None, setting: str) -> dict[nn.Parameter, float]:
    """Each parameter's factor: the product over the patterns that name it."""
    factors: dict[nn.Parameter, float] = {}
    for pattern, factor in (by_pattern or {}).items():
        factors |= {parameter: factors.get(parameter, 1.0) * factor for parameter in matching(net, pattern, setting)}
    return factors
