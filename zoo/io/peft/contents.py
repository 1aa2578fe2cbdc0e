"""The tensors and options of an adapter that turns a base into a given model."""

from statistics import mode
from typing import Any

import torch
from torch import Tensor

from zoo.components.roles import description_of
from zoo.deferred import in_memory
from zoo.errors import ZooError
from zoo.io.export import share_weights
from zoo.io.families.family import Config, Family
from zoo.io.families.table import View
from zoo.io.peft.adapter import ROWS
from zoo.io.peft.factors import HEAD, Factors, views_in_transformers
from zoo.io.weights import is_tied
from zoo.models.build import skeleton


def adapter_contents(
    updates: dict[str, list[Factors]], merged: Any, base: Any, family: Family
) -> tuple[dict[str, Tensor], Config]:
    """Each weight's updates are joined into one. Any other weight that differs from the base is written whole."""
    before = views_in_transformers(base, family)
    if is_tied(merged) != is_tied(base) or merged.vocab_size < base.vocab_size or updates.keys() - before.keys():
        raise ZooError(
            "A PEFT adapter below this run unties or shrinks the embedding, or adapts each expert apart, so the two "
            "cannot be written as one. Export without --adapter."
        )
    description = description_of(base)
    description["init_args"]["vocab_size"] = merged.vocab_size
    share_weights(merged, adapted := skeleton(description))
    after = views_in_transformers(adapted, family)

    tensors, tokens = {}, {}
    prefix, embedding = family.loaded_prefix or family.prefix, f"{family.embedding}.weight"
    for name, module in ((embedding, prefix + family.embedding), (HEAD, _module_of(HEAD))):
        rows = _values(after.pop(name))
        if (name == embedding or not is_tied(base)) and (changed := _changed_rows(rows, _values(before[name]))):
            tokens[module], tensors[module + ROWS] = changed, rows[changed]

    as_lora = [name for name in after if name in updates and not name.endswith(family.not_in_peft)]
    others = [name for name in after.keys() - as_lora if _changed_rows(_values(after[name]), _values(before[name]))]
    whole = []
    for name in sorted(others):  # such as a router's balancing bias
        module, _, attribute = name.rpartition(".")
        inside = [other for other in after if other.startswith(f"{module}.")]
        if set(inside).isdisjoint(as_lora):
            tensors |= {prefix + other: _values(after[other]) for other in inside}
            whole.append(prefix + module)
        else:  # peft cannot both copy and adapt a module, so it loads this tensor into the base, inside any wrappers
            wrappers = ".base_layer" * sum(_module_of(other) == module for other in as_lora)
            tensors[f"{prefix}{module}{wrappers}.{attribute}"] = _values(after[name])

    scale = next(iter(updates.values()))[-1].scale
    factors, options = _lora({prefix + name: Factors.summed(updates[name], scale) for name in as_lora}, scale)
    options["modules_to_save"] = sorted(set(whole)) or None
    options["trainable_token_indices"] = tokens or None
    return tensors | factors, options


def _lora(updates: dict[str, Factors], scale: float) -> tuple[dict[str, Tensor], Config]:
    """peft adapts a Linear layer as a module, and a stack of experts as a parameter."""
    if not updates:
        raise ZooError("peft can adapt none of the projections that this run adapts. Export without --adapter.")
    tensors: dict[str, Tensor] = {}
    for name, update in reversed(updates.items()):
        layer = _module_of(name)
        while f"{layer}.lora_A.weight" in tensors:  # the wrapper of a module's last parameter is the outermost
            layer += ".base_layer"
        tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"], _ = update.flattened()

    modules = {_module_of(name): update.A.size(-2) for name, update in updates.items() if update.A.dim() == 2}
    stacks = {name: update.A.size(-2) for name, update in updates.items() if update.A.dim() == 3}
    usual_rank = mode((modules | stacks).values())
    other_ranks = {target: rank for target, rank in (modules | stacks).items() if rank != usual_rank}
    return tensors, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": usual_rank,
        "lora_alpha": _alpha(scale, usual_rank),
        "rank_pattern": other_ranks,
        "alpha_pattern": {target: _alpha(scale, rank) for target, rank in other_ranks.items()},
        "target_modules": list(modules),
        "target_parameters": list(stacks) or None,
    }


def _alpha(scale: float, rank: int) -> float:
    return int(alpha) if (alpha := scale * rank) % 1 == 0 else alpha


def _changed_rows(new: Tensor, old: Tensor) -> list[int]:
    """The rows that are new, or that differ by more than the rounding of a base that was loaded in 16 bits."""
    new, old = torch.atleast_1d(new, old)
    is_same = torch.zeros(len(new), dtype=torch.bool)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        is_same[: len(old)] |= (new[: len(old)] == old.to(dtype)).reshape(len(old), -1).all(1)
    return (~is_same).nonzero().flatten().tolist()


def _values(view: View) -> Tensor:
    return in_memory(view.contiguous())


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
