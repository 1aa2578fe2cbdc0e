"""Which ranks share what: the data, a sequence, the experts, a copy of the weights."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from lightning import Trainer

from zoo.errors import ZooError


@dataclass(frozen=True)
class Mesh:
    """The ranks of a run. Those that share a sequence, the experts or a copy of the weights are neighbours.

    Args:
        size: All ranks.
        rank: This one.
        shard_size: The ranks over which one copy of the weights is sharded.
        context_parallel: The ranks that take the same rows of a batch, and split their positions.
        expert_parallel: The ranks over which a layer's experts are spread.
    """

    size: int = 1
    rank: int = 0
    shard_size: int = 1
    context_parallel: int = 1
    expert_parallel: int = 1

    def __post_init__(self) -> None:
        for name in ("context_parallel", "expert_parallel"):
            value = getattr(self, name)
            if value > 1 and self.size == 1:
                raise ZooError(f"trainer.strategy.{name} needs several devices. For one, add --trainer.strategy auto.")
            if self.shard_size % value:
                devices = "devices" if self.shard_size == self.size else "devices of a node"
                raise ZooError(f"trainer.strategy.{name} ({value}) must divide the {self.shard_size} {devices}.")

    @property
    def data_size(self) -> int:
        """The number of shares into which a batch is divided."""
        return self.size // self.context_parallel

    @property
    def data_rank(self) -> int:
        """The share that this rank takes."""
        return self.rank // self.context_parallel

    @property
    def slice_rank(self) -> int:
        """The slice of that share's positions that this rank takes."""
        return self.rank % self.context_parallel

    @property
    def sharers(self) -> str:
        """For a message: "8 devices", or "4 groups of 2 devices" under context parallelism."""
        groups = f"groups of {self.context_parallel} " if self.context_parallel > 1 else ""
        return f"{self.data_size} {groups}devices"

    def for_weights(self, device_type: str) -> Any:
        """The DeviceMesh on which FSDP2 shards."""
        mesh = _device_mesh(device_type, replicate=self.size // self.shard_size, shard=self.shard_size)
        return mesh["shard"] if self.shard_size == self.size else mesh

    def for_experts(self, device_type: str, n_experts: int) -> tuple[Any, Any]:
        """The DeviceMesh over which the experts are spread, and the one on which FSDP2 then shards a rank's experts.

        A shard holds whole experts, as Muon needs. If there are too few experts, several ranks hold the same shard.
        """
        spread = self.expert_parallel
        shard = math.gcd(n_experts // spread, self.shard_size // spread)
        copies = self.size // spread // shard
        mesh = _device_mesh(device_type, replicate=copies, shard=shard, experts=spread)
        return mesh["experts"], mesh["shard"] if copies == 1 else mesh["replicate", "shard"]

    def sequence_group(self, device_type: str) -> Any:
        """The process group of the ranks that share this one's sequences."""
        return _device_mesh(device_type, data=self.data_size, slices=self.context_parallel).get_group("slices")


def _device_mesh(device_type: str, **sizes: int) -> Any:
    return _device_mesh_in(dist.group.WORLD, device_type, tuple(sizes), tuple(sizes.values()))


@lru_cache(maxsize=32)  # making one starts process groups
def _device_mesh_in(world: Any, device_type: str, names: tuple[str, ...], shape: tuple[int, ...]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, shape, mesh_dim_names=names)


def mesh_of(trainer: Trainer) -> Mesh:
    """Under any strategy but ours, each rank has its own share of the data."""
    return getattr(trainer.strategy, "mesh", None) or Mesh(trainer.world_size, trainer.global_rank)
