"""Starting several ranks, and letting them agree."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from zoo.errors import ZooError
from zoo.kernels.collectives import all_gather_objects
from zoo.training.internals import LeanCallback

T = TypeVar("T")

_tasks: list[Callable[[], Any]] = []  # a forked child inherits this, so the task need not be pickled


def cluster_plugins(given: list[Any]) -> list[ClusterEnvironment]:
    """In a SLURM job, the ranks are started by torchrun if it is in use, by srun with several tasks, or else by zoo."""
    is_chosen = any(isinstance(plugin, ClusterEnvironment) for plugin in given) or TorchElasticEnvironment.detect()
    if is_chosen or not SLURMEnvironment.detect():
        return []
    if os.environ["SLURM_NTASKS"] == "1":
        return [LightningEnvironment()]
    try:
        return [SLURMEnvironment(auto_requeue=False)]  # Lightning's requeueing would save in the middle of a step
    except RuntimeError as error:  # it needs --ntasks-per-node
        raise ZooError(str(error)) from None


def require_all_ranks(trainer: Trainer) -> None:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    wanted = trainer.num_devices * trainer.num_nodes
    if isinstance(environment, SLURMEnvironment | TorchElasticEnvironment) and environment.world_size() != wanted:
        raise ZooError(
            f"The job has {environment.world_size()} processes, but trainer.devices x trainer.num_nodes is {wanted}."
        )


def has_other_ranks(trainer: Trainer) -> bool:
    """Whether other ranks are already running this code. Lightning starts its own only if there are steps to take."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    is_external = environment and environment.creates_processes_externally
    is_sure = dist.is_initialized() or not isinstance(environment, LightningEnvironment)
    return trainer.world_size > 1 and bool(is_external and is_sure)


def wait_for_all_nodes(trainer: Trainer) -> object:
    """Wait while other nodes tokenise, which may outlast the timeout of a collective. The caller keeps the store."""
    environment: Any = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.num_nodes == 1 or dist.is_initialized() or not has_other_ranks(trainer):
        return None
    os.environ |= {"MASTER_ADDR": environment.main_address, "MASTER_PORT": str(environment.main_port)}
    rank, size = environment.global_rank(), environment.world_size()
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timedelta(days=7)))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store.set(f"zoo/{attempt}/{rank}", "ready")
    store.wait([f"zoo/{attempt}/{other}" for other in range(size)], timedelta(days=7))
    return store


def before_fork(trainer: Trainer, task: Callable[[], T]) -> T:
    """`task()`, but in a child process if ranks will be forked from this one, as in a notebook.

    On a machine with a GPU, any backward pass starts autograd's threads, and a process forked later cannot run one.
    """
    launcher = trainer.strategy.launcher
    if launcher is None or not launcher.is_interactive_compatible:
        return task()
    _tasks.append(task)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_run_task).result()
    finally:
        _tasks.pop()


def _run_task() -> Any:
    torch.set_num_threads(1)  # OpenMP would wait for the parent's threads, which a fork leaves behind
    return _tasks[-1]()


class Ranks(LeanCallback):
    """Lets the ranks agree over the CPUs, which does not make a GPU wait, and fails at once when a rank has died."""

    group: Any = None

    def setup(self, trainer: Trainer, model: Any, stage: str) -> None:
        if trainer.world_size > 1 and self.group is None:
            self.group = dist.new_group(backend=None if trainer.strategy.root_device.type == "cpu" else "gloo")

    def start(self, trainer: Trainer) -> None:
        """Start and meet the other ranks ahead of `trainer.fit`. Those that a notebook forks start only within it."""
        self._store = wait_for_all_nodes(trainer)
        launcher = trainer.strategy.launcher
        if trainer.world_size > 1 and launcher and not launcher.is_interactive_compatible:
            launcher.launch(trainer.strategy.setup_environment, trainer=trainer)
            self.setup(trainer, None, "fit")

    @property
    def share(self) -> slice:
        """This rank's share of a list of tasks."""
        return slice(None) if self.group is None else slice(dist.get_rank(), None, dist.get_world_size())

    def agree_on(self, value: int) -> bool:
        return self.all_reduce_max(value) == -self.all_reduce_max(-value)

    def all_reduce_max(self, value: int) -> int:
        if self.group is None:
            return value
        dist.all_reduce(tensor := torch.tensor([int(value)]), dist.ReduceOp.MAX, self.group)
        return int(tensor)

    def all_gather(self, value: Any) -> list[Any]:
        return [value] if self.group is None else all_gather_objects(value, self.group)

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        if self.group is not None and isinstance(exception, RuntimeError) and self._has_dead_rank():
            raise ZooError("Another rank has died. The same command resumes from the last checkpoint.") from exception

    def _has_dead_rank(self) -> bool:
        """A collective with a dead rank fails at once. With live ones, it succeeds or is still waiting."""
        try:
            probe = dist.all_reduce(torch.tensor([0]), dist.ReduceOp.MAX, self.group, async_op=True)
            with suppress(RuntimeError):
                probe.wait(timedelta(seconds=2))
            if probe.is_completed():
                probe.wait()
        except RuntimeError:
            return True
        return False
