"""Keeping an objective's teachers apart from the model that is trained."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from zoo.components.roles import Decoder
from zoo.components.terms import collect
from zoo.errors import ZooError
from zoo.io.lora_base import keep_base, record_base, weights_fingerprint
from zoo.kernels.collectives import all_gather_objects
from zoo.objectives import Objective
from zoo.optim.shards import is_sharded, local
from zoo.runs.contents import weights_hash


class Teachers:
    """Drops the teachers' auxiliary losses, and leaves their weights out of checkpoints while those are unchanged.

    An objective's copy of the starting model is a teacher too. It is left out only if it can be loaded again.
    """

    def __init__(self, objective: Objective) -> None:
        self.nets = {f"objective.{name}.": net for name, net in objective.teachers().items()}
        self.hashes = {prefix: weights_hash(net.state_dict(prefix=prefix)) for prefix, net in self.nets.items()}
        self._reference: Any = objective.reference.net if objective.uses_reference else None
        self._reference_base = _record_if_on_disk(self._reference)
        self._collecting: list[Any] = []
        self._shard_hashes: dict[str, str | None] = {}  # of this rank's unchanged shards; None if they changed
        for net in self.nets.values():
            net.eval()
            net.register_forward_pre_hook(self._before_call)
            net.register_forward_hook(self._after_call, always_call=True)

    def _before_call(self, net: nn.Module, args: Any) -> None:
        self._collecting.append(collect())
        self._collecting[-1].__enter__()

    def _after_call(self, net: nn.Module, args: Any, output: Any) -> None:
        self._collecting.pop().__exit__(None, None, None)

    def keep_reference(self, folder: Path) -> Path | None:
        """Put the starting model into the run folder, if checkpoints leave it out, and return the copy."""
        return keep_base(self._reference, folder) if self._reference_base else None

    def leave_out(self, saved: dict[str, Any]) -> None:
        state: dict[str, Tensor] = saved["state_dict"]
        if self._reference_base:
            saved["reference"] = self._reference_base
        for prefix, net in self.nets.items():
            weights = {name: tensor for name, tensor in state.items() if name.startswith(prefix)}
            if (net is not self._reference or self._reference_base) and self._is_unchanged(prefix, weights):
                saved.setdefault("teachers", {})[prefix] = self.hashes[prefix]
                for name in weights:
                    del state[name]

    def _is_unchanged(self, prefix: str, weights: dict[str, Tensor]) -> bool:
        """Sharded weights are gathered only the first time. From then on, each rank looks at its own."""
        if not any(map(is_sharded, weights.values())):
            return weights_hash(weights) == self.hashes[prefix]
        own = weights_hash({name: local(tensor) for name, tensor in weights.items()})
        if prefix not in self._shard_hashes:
            self._shard_hashes[prefix] = own if weights_hash(weights) == self.hashes[prefix] else None
        return all(all_gather_objects(own == self._shard_hashes[prefix]))

    def put_back(self, saved: dict[str, Any]) -> None:
        for prefix, stored in saved.get("teachers", {}).items():
            if self.hashes.get(prefix) != stored:
                raise ZooError(f"{prefix[:-1]} has other weights than those that this checkpoint was trained with.")
            saved["state_dict"] |= self.nets[prefix].state_dict(prefix=prefix)


def _record_if_on_disk(net: Decoder | None) -> dict[str, Any] | None:
    """What a checkpoint says of the net's source. None unless `zoo.load` would give exactly these weights from it."""
    if net is None or net.source is None or net.source.loaded_as != "float32":
        return None
    return record_base(net) if net.source.fingerprint == weights_fingerprint(net) else None
