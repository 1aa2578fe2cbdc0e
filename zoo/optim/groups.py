"""Which parameters get which update rule and rate."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def parameter_groups(
    net: nn.Module, muon_modules: Iterable[nn.Module], lr: float, muon_lr: float, embedding_lr: float, decay: float
) -> list[dict[str, Any]]:
    """Put every trainable parameter in exactly one group.

    Muon takes the matrices in `muon_modules`, and AdamW the rest. An embedding that doubles as the head counts as a
    plain matrix. Only matrices decay.
    """
    tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
    tables -= {module.weight for module in net.modules() if isinstance(module, nn.Linear)}
    hidden = {parameter for module in muon_modules for parameter in module.parameters() if parameter.dim() == 2}
    groups: dict[str, dict[str, Any]] = {
        "muon": {"lr": muon_lr, "weight_decay": decay},
        "embeddings": {"lr": embedding_lr, "weight_decay": 0.0},
        "matrices": {"lr": lr, "weight_decay": decay},
        "vectors": {"lr": lr, "weight_decay": 0.0},
    }
    for name, parameter in net.named_parameters():
        kind = "matrices" if parameter.dim() > 1 else "vectors"
        kind = "embeddings" if parameter in tables else "muon" if parameter in hidden else kind
        if parameter.requires_grad:
            groups[kind].setdefault("params", []).append((name, parameter))
    return [{**group, "name": kind, "peak_lr": group["lr"]} for kind, group in groups.items() if "params" in group]
