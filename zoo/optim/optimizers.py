"""Making a registered optimizer, and loading a saved state into it."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from zoo.errors import ZooError
from zoo.optim.shards import shard_state
from zoo.registry import class_and_options, factory_of, instantiate, keywords, register, supplied_to

State = dict[str, Any]

# Left out: LBFGS and Rprop are for full batches, SparseAdam for sparse gradients, and torch's Muon for matrices.
for _name in "SGD Adam AdamW Adamax NAdam RAdam Adafactor Adagrad Adadelta RMSprop ASGD".split():  # noqa: SIM905
    register(getattr(torch.optim, _name))

# Their steps follow the size of the gradient or of the weights, and so depend on the width in other ways.
UNLIKE_ADAM = (torch.optim.SGD, torch.optim.ASGD, torch.optim.Adadelta, torch.optim.Adafactor)


def make_optimizer(groups: list[dict[str, Any]], settings: Mapping[str, Any], replicas: Any = None) -> Optimizer:
    """The optimizer that a LanguageModel's settings name. It gets those of them that its class lists as `supplied`."""
    cls, _ = class_and_options(factory_of(settings["optimizer"]))
    if settings.get("base_width") and isinstance(cls, type) and issubclass(cls, UNLIKE_ADAM):
        raise ZooError(
            f"model.base_width has rules for Muon and for optimizers like Adam, but none for {cls.__name__}."
        )
    offered = {**settings, "replicas": replicas}
    supplied = {name: value for name, value in offered.items() if name in supplied_to(cls)}
    try:
        optimizer = instantiate(Optimizer, settings["optimizer"], groups, **supplied)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ZooError(f"model.optimizer cannot be used: {error}") from error
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    optimizer.register_load_state_dict_pre_hook(arrange_state)

    if settings["weight_decay"] and "weight_decay" not in keywords(cls) | optimizer.defaults:
        warnings.warn(f"{cls.__name__} takes no weight_decay, so it may ignore model.weight_decay.", stacklevel=2)
    for name, default in (("betas", (0.9, 0.95)), ("momentum", 0.95)):  # a preset may set these, so only warn
        is_set = not np.array_equal(settings[name], default)
        if is_set and name in optimizer.defaults and not np.array_equal(settings[name], optimizer.defaults[name]):
            warnings.warn(f"model.{name} is for muon and adamw. Here, set model.optimizer.{name}.", stacklevel=2)
    return optimizer


def arrange_state(optimizer: Optimizer, saved: State) -> State:
    """A copy of a saved `state_dict()` that fits this optimizer's groups, and the shards of its parameters.

    Parameters are matched by name, so the saved groups may be laid out otherwise. A group takes the saved settings of
    its first parameter. Whatever the saved state lacks stays as the optimizer was made, but a matrix that Muon took
    whole in the saved run is not split into pieces now.
    """
    saved_places = {
        name: (group, index)
        for group in saved["param_groups"]
        for name, index in zip(group.get("param_names", group["params"]), group["params"], strict=True)
    }
    saved_pieces = {
        index: rows
        for group in saved["param_groups"]
        for index, rows in zip(group["params"], group.get("pieces", ()), strict=False)
    }
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}  # state of no parameter
    groups, start = [], 0
    for group in optimizer.param_groups:
        indices = list(range(start, start + len(group["params"])))
        places = [saved_places.get(name, ({}, None)) for name in group.get("param_names", indices)]
        for index, param, (_, saved_index) in zip(indices, group["params"], places, strict=True):
            if values := saved["state"].get(saved_index):
                state[index] = {key: shard_state(value, param) for key, value in values.items()}
        settings = copy.deepcopy(places[0][0]) if places else {}
        layout: State = {key: group[key] for key in ("name", "param_kind", "param_names") if key in group}
        if "pieces" in group:
            pairs = zip(group["pieces"], places, strict=True)
            layout["pieces"] = [own if index is None else saved_pieces.get(index) for own, (_, index) in pairs]
        groups.append(group | settings | layout | {"params": indices})
        start += len(indices)
    return saved | {"state": state, "param_groups": groups}
