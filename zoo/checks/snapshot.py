"""Saving, comparing and restoring what a call may change in a model."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TORCHS_OWN = frozenset(vars(nn.Module()))
_GENERATORS = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class StateSnapshot:
    """A model's buffers and attributes as they are now, to be put back after a call that may have changed them."""

    def __init__(self, net: nn.Module) -> None:
        tables: list[dict[str, Any]] = [table for module in net.modules() for table in (vars(module), module._buffers)]
        self._tables = [(table, dict(table)) for table in tables]
        own = [(table, name, table[name]) for table in tables for name in table.keys() - _TORCHS_OWN]
        tensors = [value for _, _, value in own if isinstance(value, Tensor)] + list(_frozen_vectors(net).values())
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._containers = [(v, copy.copy(v)) for _, _, v in own if isinstance(v, list | deque | dict | set)]
        self._generators = [(table, name, copy.deepcopy(v)) for table, name, v in own if isinstance(v, _GENERATORS)]

    @property
    def has_generators(self) -> bool:
        return bool(self._generators)

    def restore(self, generators: bool = True) -> None:
        """Without `generators`, the parts' own random generators go on from where they are."""
        states = [copy.deepcopy(saved) if generators else table[name] for table, name, saved in self._generators]
        for table, saved in self._tables:
            table.clear()
            table.update(saved)
        for tensor, values in self._tensors:
            tensor.data = values.clone()
        for container, items in self._containers:
            container.clear()
            if isinstance(container, list | deque):
                container.extend(items)
            else:
                container.update(items)
        for (table, name, _), state in zip(self._generators, states, strict=True):
            table[name] = state


@contextmanager
def keeping_weights(net: nn.Module) -> Iterator[None]:
    """Afterwards the weights are as before, whatever a part has done to them."""
    saved = {weight: weight.detach().clone() for weight in net.parameters()}
    try:
        yield
    finally:
        for weight, values in saved.items():
            weight.detach().copy_(values)


def held_values(net: nn.Module) -> dict[str, Any]:
    """A copy of each tensor or number that a module holds and no optimizer trains, by its dotted name."""
    held: dict[str, Any] = _frozen_vectors(net)
    for path, module in net.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if name not in _TORCHS_OWN and isinstance(value, Tensor | int | float):
                held[f"{path}.{name}".lstrip(".")] = value
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in held.items()}


def changed_since(before: dict[str, Any], net: nn.Module) -> list[str]:
    """The names of the held values that are new, or no longer as in `before`."""
    return [name for name, value in held_values(net).items() if name not in before or not _same(before[name], value)]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return type(a) is type(b) and a == b


def _frozen_vectors(net: nn.Module) -> dict[str, Any]:
    """A frozen vector often serves as a buffer. Frozen matrices are left out, since they would be costly to copy."""
    return {name: weight for name, weight in net.named_parameters() if not weight.requires_grad and weight.dim() < 2}
