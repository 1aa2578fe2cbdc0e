"""A training step as the first rank of a fake process group, on tensors without values: its memory and its traffic.

This needs many private names of torch, so only `zoo plan` imports it.
"""

import gc
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning import Trainer
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo.batch import Batch
from zoo.components.terms import collect
from zoo.deferred import replace_parameters
from zoo.errors import ZooError, locate
from zoo.models.transformer import named_blocks
from zoo.optim.shards import local
from zoo.training.mesh import mesh_of
from zoo.training.module import LanguageModel, lower_the_stream
from zoo.training.sharding import set_accumulating, shard
from zoo.training.strategies import COMPUTE_DTYPES, FSDP2Strategy

_KINDS = {"allgather": "all_gather", "reducescatter": "reduce_scatter", "alltoall": "all_to_all"}
_KINDS |= {"allreduce": "all_reduce", "broadcast": "broadcast"}


class Call(NamedTuple):
    kind: str
    dtype: torch.dtype
    n_values: int  # of the larger of its input and output
    n_ranks: int

    @property
    def bytes_sent(self) -> float:
        """By each rank, in a ring."""
        passes = 2 if self.kind == "all_reduce" else 1
        return passes * self.n_values * self.dtype.itemsize * (self.n_ranks - 1) / self.n_ranks


class Tracker(TorchDispatchMode):
    """Notes each collective, and the most memory that the tensors it has seen take at once."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.sizes: dict[int, int] = {}  # of each live storage, by its id
        self.live_bytes = self.peak_bytes = 0

    def count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.live_bytes += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operations on the shards
        result = func(*args, **kwargs or {})
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            self.count(local(tensor).untyped_storage())
        name = func.__name__.replace("_", "") if "c10d" in func.namespace else ""
        if kind := next((kind for word, kind in _KINDS.items() if word in name), None):
            each = [[leaf for leaf in tree_leaves(arg) if torch.is_tensor(leaf)] for arg in args]  # one may be a list
            n_values = max(sum(map(torch.numel, tensors)) for tensors in each)
            groups = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
            n_ranks = dist.ProcessGroup.unbox(groups[0]).size() if groups else dist.get_world_size()
            self.calls.append(Call(kind, each[0][0].dtype, n_values, n_ranks))
        return result


@contextmanager
def as_first_rank(n_ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=n_ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class StepCost(NamedTuple):
    peak_bytes: int
    state_bytes: int  # of this rank's weights and optimizer state
    bytes_sent: float


class PlanningMode(FakeTensorMode):
    """Makes fake tensors on the CPU that stand for those of another device. Kernels ask with `planned_device`."""

    def __init__(self, device_type: str) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.planned_device = device_type


@contextmanager
def simulating(model: LanguageModel, trainer: Trainer, mode: PlanningMode) -> Iterator["Simulation"]:
    """`model` was built under `mode`. The trainer gives only the strategy and the precision."""
    tracker, resize = Tracker(), torch.UntypedStorage.resize_
    find_shapes = ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP2 frees what it has gathered
        resize(storage, size)
        tracker.count(storage)

    def uncounted_shapes(*args: Any) -> Any:  # to find shapes, DTensor tries each operation on whole tensors
        with patch.object(tracker, "count", lambda storage: None):
            return find_shapes(*args)

    with (
        as_first_rank(trainer.world_size),
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_shapes),
        tracker,
    ):
        try:
            yield Simulation(model, trainer, mode, tracker)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise ZooError(
                f"A step cannot be simulated, since it reads a tensor's values.\n{locate(error):.300}"
            ) from None


class Simulation:
    """Takes the steps of `zoo fit`, uncompiled and without documents."""

    def __init__(self, model: LanguageModel, trainer: Trainer, mode: PlanningMode, tracker: Tracker) -> None:
        self.fake_mode, self.is_cpu, self.tracker = mode, mode.planned_device == "cpu", tracker
        self.ranks_per_host = trainer.num_devices
        self.strategy: Any = trainer.strategy if isinstance(trainer.strategy, FSDP2Strategy) else None
        self.dtype = COMPUTE_DTYPES.get(trainer.precision)
        dtype = {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(trainer.precision)
        with self.fake_mode:
            replace_parameters(model, lambda weight: torch.empty(weight.shape, dtype=dtype or weight.dtype))
        self.weight_bytes = [weight.nbytes for weight in model.parameters()]
        self.writes_shards = bool(self.strategy and self.strategy.writes_shards(model))
        if model.hparams["bf16_stream"]:
            lower_the_stream(model.net)
        vars(model)["forward"] = lambda batch: model.objective(model.net, batch)
        self.model, self.root = model, model
        if self.strategy:
            self.root = shard(model, mesh_of(trainer), torch.device("cpu"), self.dtype)
        is_ddp = trainer.world_size > 1 and not self.strategy
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.buckets = [torch.empty_like(weight) for weight in trained] if is_ddp else []  # DDP reduces a copy
        self.optimizer = model.make_optimizer(dist.group.WORLD if is_ddp else None)
        for weight in trained:  # a first step makes the optimizer's state
            weight.grad = torch.zeros_like(weight)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.peaks: dict[int, int] = {}  # by the size of the micro-batch

    def step(self, rows: int, seq_len: int, micro_batches: int) -> StepCost:
        """Simulate a step. Only two micro-batches run: one that accumulates, and the last."""
        tracker, sent, rows_per_window = self.tracker, 0.0, 2 if self.model.objective.reads_pairs else 1
        gc.collect()
        tracker.peak_bytes = tracker.live_bytes
        for is_last in [False, True][micro_batches == 1 :]:
            tracker.calls.clear()
            if self.strategy:
                set_accumulating(self.root, not is_last, self.strategy.reduce_once)
            with self.fake_mode:
                self._micro_batch(torch.zeros(rows * rows_per_window, seq_len, dtype=torch.int64))
            if is_last:
                for bucket in self.buckets:
                    dist.all_reduce(bucket)
                kept = [weight.clone() for weight in self._sampled_weights()] if self.is_cpu else []
                self.optimizer.step()
                self.optimizer.zero_grad()
                kept.clear()
            sent += sum(call.bytes_sent for call in tracker.calls) * (1 if is_last else micro_batches - 1)
        self.peaks[rows] = tracker.peak_bytes
        return StepCost(tracker.peak_bytes, sum(local(tensor).nbytes for tensor in self._state()), sent)

    def largest_micro_batch(self, n_bytes: float, seq_len: int, share: int) -> int:
        """The largest divisor of a device's `share` of the batch that fits in `n_bytes`, or 0 if none does."""

        def peak(rows: int) -> int:
            return self.peaks.get(rows) or self.step(rows, seq_len, share // rows).peak_bytes

        sizes = [rows for rows in range(1, share + 1) if share % rows == 0]
        return [0, *sizes][bisect_right(sizes, n_bytes, key=peak)]

    def host_bytes(self, step: StepCost) -> int:
        """The most that a node's ranks hold in host memory, as they build the model or save it."""
        ranks, whole_state = self.ranks_per_host, sum(tensor.nbytes for tensor in self._state())
        staged = ranks * step.state_bytes if self.writes_shards else whole_state
        if self.is_cpu:  # only FSDP2 copies the state to save it
            return max(ranks * step.peak_bytes, ranks * step.state_bytes + staged * bool(self.strategy))
        built = max(self.weight_bytes) if self.strategy else sum(self.weight_bytes)
        sampled = ranks * sum(weight.nbytes for weight in self._sampled_weights())
        return max(ranks * built, staged + sampled if self.writes_shards else max(staged, sampled))

    def _sampled_weights(self) -> list[Tensor]:
        """What layers.csv keeps in host memory during some steps."""
        weights = (weight for block in named_blocks(self.model.net).values() for weight in block.parameters())
        return [local(weight.detach()) for weight in weights if weight.requires_grad]

    def _micro_batch(self, tokens: Tensor) -> None:
        with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None), collect() as terms:
            sums = self.root(Batch(tokens, tokens))
        torch.autograd.backward([loss for loss in (*sums.values(), *terms.losses.values()) if loss.requires_grad])

    def _state(self) -> list[Tensor]:
        values = tree_leaves(list(self.optimizer.state.values()))
        return [*self.model.parameters(), *(value for value in values if isinstance(value, Tensor))]
