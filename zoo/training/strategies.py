"""How a run is spread over devices."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from zoo.components.context import Context
from zoo.components.roles import Block
from zoo.errors import ZooError
from zoo.optim.shards import full_tensor, shard_state
from zoo.training.internals import LeanCallback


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

        model = self._module
        for name, _ in model.named_parameters():
            if not name.startswith(("net.", "objective.")):
                raise ZooError(f"fsdp2 shards the net and the objective, so move the parameter {name} into either.")
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for block in reversed([module for module in model.modules() if isinstance(module, Block)]):
            block.register_forward_hook(_output_last)
            fully_shard(block, mesh=mesh)
        for root in (model.net, model.objective):  # the embedding and the head stay in one group, and so stay tied
            fully_shard(root, mesh=mesh)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if any(isinstance(optimizer, torch.optim.Adafactor) for optimizer in self.optimizers):
            raise ZooError("torch's Adafactor cannot step sharded weights. Use ddp, or another optimizer.")

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:  # one that a subclass of LanguageModel made has loaded whole tensors
            for param, state in optimizer.state.items():
                state.update({key: shard_state(value, param) for key, value in state.items()})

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
        self._module.objective.reshard()

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def to_first_rank(tensor: Tensor) -> Tensor | None:
            gathered = full_tensor(tensor)
            return gathered.cpu() if self.is_global_zero else None

        return apply_to_collection(state, Tensor, to_first_rank)


def _output_last(block: Block, args: tuple[Any, ...], output: Tensor) -> Tensor:
    """FSDP2 gathers a block's weights when the backward pass reaches its output, which must precede any added loss."""
    has_terms = len(args) > 1 and isinstance(args[1], Context) and args[1].outbox.records
    return output.clone() if has_terms else output


class OrderedReduction(LeanCallback):
    """Makes DDP on more than two CPUs repeat bit for bit. Two terms have the same sum in either order."""

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if isinstance(trainer.model, DistributedDataParallel) and trainer.world_size > 2 and model.device.type == "cpu":
            trainer.model.register_comm_hook(None, _mean_in_rank_order)


def _mean_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook whose rounding does not depend on the layout of the buckets, which differs just after a resume."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathering = dist.all_gather(parts, bucket.buffer(), async_op=True)

    def mean(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises if a rank has died
        return reduce(torch.add, parts) / len(parts)

    return gathering.get_future().then(mean)
