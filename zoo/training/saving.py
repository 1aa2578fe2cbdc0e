"""How Lightning's checkpoints reach the disk: as one file from the first rank, or as shards from all of them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from zoo.deferred import all_in_memory
from zoo.errors import on_all_ranks
from zoo.io import checkpoint
from zoo.io.sharded import Staged
from zoo.kernels.collectives import all_gather_objects


class RunSave(NamedTuple):
    """Lightning's `storage_options` when a run saves its `last.ckpt`."""

    copies: list[Path]  # such as best.ckpt; written first, since a run that resumed from last.ckpt would skip them
    keep_old_as: Path | None


class CheckpointFiles(CheckpointIO):
    """Atomic, checked files. `is_for_shards` says that the strategy takes deferred tensors."""

    def __init__(self, is_for_shards: bool = False) -> None:
        super().__init__()
        self.is_for_shards = is_for_shards
        self.resumed: Callable[[], checkpoint.Checkpoint] | None = None  # replaces the next read of a file

    def save_checkpoint(self, saved: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        copies, keep_old_as = storage_options or RunSave([], None)
        saved = apply_to_collection(saved, Tensor, Tensor.cpu)
        for copy in copies:
            checkpoint.write(saved, copy)
        checkpoint.write(saved, Path(path), keep_old_as)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        if Path(path).name == ".temp.ckpt":  # the bare weights, which forked ranks hand back to a notebook
            return torch.load(path, weights_only=True)
        read, self.resumed = self.resumed, None
        return read_now(read() if read else checkpoint.read(Path(path)), self.is_for_shards)

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def read_now(saved: dict[str, Any], is_for_shards: bool) -> dict[str, Any]:
    """Read a sharded checkpoint's tensors before a save replaces its files. FSDP2 reads its own rows a little later."""
    waiting = ("state_dict", "training_weights", "optimizer_states") if is_for_shards else ()
    for key in saved.keys() - set(waiting):
        saved[key] = all_in_memory(saved[key])
    return saved


class ShardWriter:
    """Writes this rank's part of one checkpoint at a time, on a thread. Every rank must make the same calls."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo")  # the thread's collectives must not come between those of a step
        self.writing: Future[None] | None = None

    def start(self, saved: dict[str, Any], path: Path, copies: list[Path], keep_old_as: Path | None) -> None:
        """Returns once the tensors are copied to host memory."""
        self.wait()
        with on_all_ranks():
            staged = Staged(saved, dist.get_rank())
        thread, all_gather = ThreadPoolExecutor(1), partial(all_gather_objects, group=self.group)
        self.writing = thread.submit(staged.write, [*copies, path], keep_old_as, all_gather)
        thread.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        """Whether a write has finished or failed, and `wait` has not been called since."""
        return self.writing is not None and self.writing.done()

    def wait(self) -> None:
        """Raises on every rank if any could not write."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()
