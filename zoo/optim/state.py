"""An optimizer's saved state, keyed by parameter name, so that it loads under any strategy and in any later release."""

from typing import Any

from torch.optim import Optimizer

from zoo.optim.shards import shard_state

_REST = "(the rest)"  # the key of all that belongs to no parameter, such as the groups' current rates


def key_state_by_name(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_post_hook(_by_name)
    optimizer.register_load_state_dict_pre_hook(_by_position)


def _by_name(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    state, named, groups = dict(packed["state"]), {}, {}
    for group in packed["param_groups"]:
        for name, index in zip(group["param_names"], group["params"], strict=True):
            named[name] = dict(state.pop(index, {}))
        groups[group["param_names"][0]] = {key: group[key] for key in group.keys() - {"params", "param_names"}}
    return named | {_REST: packed | {"state": state, "param_groups": groups}}


def _by_position(optimizer: Optimizer, named: dict[str, Any]) -> dict[str, Any]:
    """A setting that the saved groups lack keeps the value that the optimizer was made with."""
    rest = named.get(_REST, {"state": {}, "param_groups": {}})
    state, groups, n_params = dict(rest["state"]), [], 0
    for group in optimizer.param_groups:
        indices = list(range(n_params, n_params := n_params + len(group["params"])))
        for index, name, param in zip(indices, group["param_names"], group["params"], strict=True):
            if named.get(name):
                state[index] = {key: shard_state(value, param) for key, value in named[name].items()}
        groups.append(group | rest["param_groups"].get(group["param_names"][0], {}) | {"params": indices})
    return rest | {"state": state, "param_groups": groups}
