"""How a run is spread over devices, and how Lightning reaches our checkpoint files."""

from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor

from zoo.components.roles import Block
from zoo.io import checkpoint
from zoo.optim.shards import whole


class FSDP2Strategy(DDPStrategy):
    """Shards weights, gradients and optimizer state over all ranks, and saves them as one ordinary checkpoint.

    The model is built, or restored, whole in each rank's host memory, so its weights are those of any other strategy.
    It moves to the device one block at a time, as it is sharded.
    """

    def model_to_device(self) -> None:
        self._module.score.to(self.root_device)

    def configure_ddp(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard  # slow to import

        net = self._module.net
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for block in reversed([module for module in net.modules() if isinstance(module, Block)]):
            fully_shard(block, mesh=mesh)
        fully_shard(net, mesh=mesh)  # the embedding and the head stay in one group, and so stay tied

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.reshard()
        return self._gathered(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._gathered(super().optimizer_state(optimizer))

    def on_validation_end(self) -> None:
        self.reshard()

    def reshard(self) -> None:
        """The root's weights stay gathered after a forward pass that has no backward pass."""
        self._module.net.reshard()

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def to_first_rank(tensor: Tensor) -> Tensor | None:
            gathered = whole(tensor)
            return gathered.cpu() if self.is_global_zero else None

        return apply_to_collection(state, Tensor, to_first_rank)


def mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook whose rounding does not depend on the layout of the buckets, which differs just after a resume."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathering = dist.all_gather(parts, bucket.buffer(), async_op=True)

    def mean(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises if a rank has died
        return reduce(torch.add, parts) / len(parts)

    return gathering.get_future().then(mean)


class CheckpointFiles(CheckpointIO):
    """Atomic, checked files. Saving `last.ckpt` keeps the one before as `previous.ckpt`."""

    def __init__(self) -> None:
        super().__init__()
        self.last_is_whole = True

    def save_checkpoint(self, saved: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        path = Path(path)
        is_last = path.name == "last.ckpt"
        saved = apply_to_collection(saved, Tensor, Tensor.cpu)
        checkpoint.write(saved, path, path.with_name("previous.ckpt") if is_last and self.last_is_whole else None)
        self.last_is_whole |= is_last

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return checkpoint.read(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
