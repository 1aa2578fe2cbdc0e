"""How a run is spread over devices."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zoo.checks.splitting import require_splittable
from zoo.deferred import replace_parameters, standing_for
from zoo.errors import DamagedCheckpoint, ZooError, on_all_ranks, require_positive
from zoo.hashing import mix
from zoo.io import checkpoint, sharded
from zoo.kernels.collectives import all_gather_objects
from zoo.optim.shards import clip_gradients, full_tensor, gradient_norms, is_sharded, joint_norm, shard_state
from zoo.runs.contents import Contents
from zoo.seeding import seed_generators
from zoo.training.mesh import Mesh
from zoo.training.saving import CheckpointFiles, RunSave, ShardWriter, read_now
from zoo.training.sharding import require_fits_mesh, set_accumulating, shard, transformers_in
from zoo.values import coerced

COMPUTE_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_LARGE_MODEL = 100_000_000  # parameters, whose checkpoint takes about 1 GB


class FSDP2Strategy(DDPStrategy):
    """Shards the weights, gradients and optimizer state of any LightningModule over all ranks.

    The weights are those of any other strategy. Under mixed precision they are gathered in the lower one, and the
    gradients are reduced in fp32.

    Args:
        within_node: Whether to shard within each node and replicate across nodes.
        reduce_once: Whether to reduce gradients once per optimizer step. Each rank then holds them whole, in fp32.
        sharded_checkpoints: Whether each rank writes its own part of a checkpoint; by default from 100M parameters.
        expert_parallel: The ranks over which each layer's experts are spread. Tokens are sent to their experts.
        context_parallel: The ranks over which each sequence is split.
    """

    lightning_module: Any

    @coerced
    def __init__(
        self,
        within_node: bool = False,
        reduce_once: bool = False,
        sharded_checkpoints: bool | None = None,
        expert_parallel: int = 1,
        context_parallel: int = 1,
    ) -> None:
        super().__init__()
        require_positive(expert_parallel=expert_parallel, context_parallel=context_parallel)
        self.within_node, self.reduce_once, self.sharded_checkpoints = within_node, reduce_once, sharded_checkpoints
        self.expert_parallel, self.context_parallel = expert_parallel, context_parallel
        self.root: Any = None  # what `shard` gave
        self.scalars: list[Tensor] = []  # FSDP2 cannot shard them, so every rank keeps its own
        self.is_accumulating = False
        self._compared_stages: set[Any] = set()

    @property
    def mesh(self) -> Mesh:
        shard_size = self.num_processes if self.within_node else self.world_size
        return Mesh(self.world_size, self.global_rank, shard_size, self.context_parallel, self.expert_parallel)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.mesh.data_size, "rank": self.mesh.data_rank}

    def writes_shards(self, model: nn.Module) -> bool:
        """Never by default under a plain Trainer, whose checkpoints may hold any object or go to a URL."""
        if self.sharded_checkpoints is not None:
            return self.sharded_checkpoints
        is_large = sum(weight.numel() for weight in model.parameters()) >= _LARGE_MODEL
        return is_large and isinstance(self.checkpoint_io, CheckpointFiles)

    @cached_property
    def writer(self) -> ShardWriter:
        return ShardWriter()

    def setup(self, trainer: Trainer) -> None:
        if not self.lightning_module.automatic_optimization:
            raise ZooError("fsdp2 needs automatic optimization, since it gathers weights around each step. Use ddp.")
        vars(self.precision_plugin)["clip_gradients"] = _clip_on_any_mesh
        if self.context_parallel > 1:
            self._seed_slices_alike()
        Strategy.setup(self, trainer)  # not DDP's setup, which would treat the shards as whole tensors

    def _seed_slices_alike(self) -> None:
        """Ranks that split a sequence must draw the same noise for it, also in a script that sets no seed."""
        seed = mix(self.broadcast(int(torch.randint(2**31, ()))), self.mesh.data_rank)
        seed_generators(seed)
        torch.manual_seed(seed)  # of every device

    def model_to_device(self) -> None:
        """Do nothing, since the whole model need not fit on a device. `shard` puts each shard there."""

    def _setup_model(self, model: nn.Module) -> Any:
        if self.root is None or self.root.module is not model:
            if self._layer_sync:
                self._layer_sync.apply(model)
            with on_all_ranks():
                require_fits_mesh(model, self.mesh)
                for body in transformers_in(model) if self.context_parallel > 1 else ():
                    require_splittable(body, self.context_parallel)
            self.root = shard(model, self.mesh, self.root_device, COMPUTE_DTYPES.get(self.precision_plugin.precision))
        model.to(self.root_device)  # scalars, buffers and metrics
        self.scalars = [weight for weight in model.parameters() if weight.dim() == 0]
        with torch.no_grad():
            self.root()  # FSDP2 takes the first unit that is called for the outermost
        self.root.reshard()
        return self.root

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        stage = self.lightning_module.trainer.state.stage
        if self.context_parallel > 1 and stage not in self._compared_stages:
            self._compared_stages.add(stage)
            self._require_same_in_each_slice(batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    def _require_same_in_each_slice(self, batch: Any) -> None:
        hashes = all_gather_objects(Contents().hash(batch))
        with on_all_ranks():
            if any(one != hashes[rank - rank % self.context_parallel] for rank, one in enumerate(hashes)):
                raise ZooError(
                    "Ranks that split a sequence got different batches. With context_parallel, a loader must take its "
                    "share by trainer.strategy.mesh.data_rank and data_size."
                )

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Lightning puts this around each micro-batch but a step's last."""
        self._set_accumulating(True)
        yield
        self._set_accumulating(False)

    def _set_accumulating(self, is_accumulating: bool) -> None:
        self.is_accumulating = is_accumulating
        set_accumulating(self.root, is_accumulating, self.reduce_once)

    def post_backward(self, closure_loss: Tensor) -> None:
        scalars = [scalar for scalar in self.scalars if scalar.requires_grad]
        if scalars and not self.is_accumulating:
            grads = torch.stack(
                [torch.zeros_like(scalar) if scalar.grad is None else scalar.grad for scalar in scalars]
            )
            dist.all_reduce(grads)
            for scalar, grad in zip(scalars, grads / self.world_size, strict=True):
                scalar.grad = grad.to(scalar.dtype)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if any(isinstance(optimizer, torch.optim.Adafactor) for optimizer in self.optimizers):
            raise ZooError("torch's Adafactor cannot step sharded weights. Use ddp, or another optimizer.")

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if isinstance(self.checkpoint_io, CheckpointFiles) or not Path(checkpoint_path).is_dir():
            return super().load_checkpoint(checkpoint_path, weights_only)
        path, is_damaged = Path(checkpoint_path), False
        try:
            checkpoint.verify(path, slice(self.global_rank, None, self.world_size))
        except DamagedCheckpoint:
            is_damaged = True
        if self.reduce_boolean_decision(is_damaged, all=False):
            raise DamagedCheckpoint(path)
        return read_now(sharded.read(path), is_for_shards=True)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights as deferred tensors. Each rank reads its rows when they are sharded."""
        replace_parameters(self.lightning_module, standing_for)
        weights = self.lightning_module.state_dict()  # sharded, if this trainer has run before
        state = {
            name: shard_state(value, weights[name]) if is_sharded(weights.get(name)) else standing_for(value)
            for name, value in checkpoint["state_dict"].items()
        }
        super().load_model_state_dict({"state_dict": state}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            with optimizer.register_load_state_dict_pre_hook(_own_shards):
                optimizer.load_state_dict(state)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.root.reshard()
        return self._to_save(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._to_save(super().optimizer_state(optimizer))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """A run's own save goes on in the background. Any other caller can read the checkpoint on return."""
        if not self.writes_shards(self.lightning_module):
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        self.writer.start(checkpoint, Path(filepath), *(storage_options or RunSave([], None)))
        if not storage_options:
            self.writer.wait()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and sharded.is_folder_of_shards(Path(filepath)):
            shutil.rmtree(filepath)
        super().remove_checkpoint(filepath)

    def on_validation_end(self) -> None:
        self.root.reshard()  # its weights stay gathered after a forward pass that has no backward pass

    on_test_end = on_predict_end = on_train_end = on_validation_end

    def _to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        def to_first_rank(tensor: Tensor) -> Tensor | None:
            gathered = full_tensor(tensor)
            return gathered.cpu() if self.is_global_zero else None

        return state if self.writes_shards(self.lightning_module) else apply_to_collection(state, Tensor, to_first_rank)


def _clip_on_any_mesh(optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
    """In place of Lightning's clipping, which cannot join the norms of spread experts to the others."""
    if clip_val > 0 and (norms := gradient_norms(optimizer)):
        clip_gradients(list(norms), clip_val, gradient_clip_algorithm, joint_norm(norms))


def _own_shards(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A saved `state_dict()`, with this rank's shards in place of whole tensors."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    by_index = dict(zip((index for group in saved["param_groups"] for index in group["params"]), params, strict=False))
    state = {
        index: apply_to_collection(values, Tensor, shard_state, by_index.get(index))
        for index, values in saved["state"].items()
    }
    return saved | {"state": state}


class OrderedReduction(Callback):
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
