"""A user's own DataModule or DataLoader, as a source whose batches follow from a seed and a position."""

import getpass
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, SequentialSampler

from zoo.errors import ZooError, users_errors
from zoo.files import locked
from zoo.hashing import mix
from zoo.registry import flatten
from zoo.runs.contents import Contents, is_plain
from zoo.runs.identity import Settings
from zoo.seeding import keeping_generators, seed_generators
from zoo.training import internals
from zoo.training.mesh import Mesh, mesh_of

_TRAINING_SET = "data (its training set)"
FREE_SETTINGS = {"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"}
_LIGHTNINGS_OWN = {*vars(LightningDataModule()), "_hparams", "_hparams_name", "_hparams_initial"}


class LoaderSource:
    """Takes the loaders of a DataModule, or of a model that has its own.

    A DataLoader over a map-style data set is *replayed*: its sampler is seeded for each epoch and its data set for each
    batch, so a run resumes exactly, with any number of workers. Each of its batches is split among the ranks.
    """

    seq_len = tokens_per_step = 0  # unknown
    date = tokenizer = None

    def __init__(self, owner: LightningDataModule | LightningModule, seed: int, accumulation: int) -> None:
        self.owner, self.seed, self.accumulation = owner, seed, accumulation
        self.max_batches: int | None = None  # of each epoch
        self.epoch = self.batch = 0  # the next batch that training takes
        self.contents = Contents(reads_files=True, ignored=(Trainer, LightningModule))
        base = LightningModule if isinstance(owner, LightningModule) else LightningDataModule
        if not is_overridden("train_dataloader", owner, base):
            raise ZooError(f"{type(owner).__name__} has no train_dataloader. Name the data to train on.")
        with (
            keeping_generators(),
            _one_rank_at_a_time(),
            users_errors(f"{type(owner).__name__} could not make its data"),
        ):
            seed_generators(seed)  # a random split must be the same at every start, and on every rank
            owner.trainer = Trainer(accelerator="cpu", devices=1, barebones=True)
            owner.prepare_data()
            owner.setup("fit")
            self.loader: Any = owner.train_dataloader()
            self.validation: Any = owner.val_dataloader() if is_overridden("val_dataloader", owner, base) else None
        self.validation_loaders = [] if self.validation is None else CombinedLoader(self.validation).flattened
        if isinstance(self.loader, list | tuple | dict):
            raise ZooError("train_dataloader must return one loader. Join several in a data set or a CombinedLoader.")
        if any(isinstance(part, DistributedSampler) for part in _parts(self.loader)):
            raise ZooError("Leave the DistributedSampler out: zoo splits each of the loader's batches among the ranks.")
        if self.n_batches == 0:
            raise ZooError("The training loader has no batches.")

    def __str__(self) -> str:
        size = f", {self.n_batches:,} batches per epoch" if self.n_batches else ""
        return f"{type(self.owner).__name__}{size}"

    @property
    def is_replayed(self) -> bool:
        loader = self.loader
        is_torchs = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        return is_torchs and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None

    @property
    def has_exact_length(self) -> bool:
        """Any other batch sampler, such as one that groups by length, may give a different number in each epoch."""
        return self.is_replayed and type(self.loader.batch_sampler) is BatchSampler

    @property
    def n_batches(self) -> int | None:
        try:
            return min(len(self.loader), self.max_batches or len(self.loader))
        except (TypeError, RuntimeError):
            return self.max_batches

    @property
    def steps_per_epoch(self) -> int:
        if self.n_batches is None:
            raise ZooError("The training loader has no length. Set trainer.max_steps, and count intervals in steps.")
        return math.ceil(self.n_batches / self.accumulation)

    def epochs_for(self, steps: int) -> int:
        """The number of epochs that have begun once training has taken this many further steps."""
        return self.epoch + math.ceil((self.batch / self.accumulation + steps) / self.steps_per_epoch)

    def limit(self, batches: float | None) -> None:
        """Train on this number, or share, of each epoch's batches."""
        if isinstance(batches, float):
            batches = math.ceil(batches * self.steps_per_epoch * self.accumulation)
        self.max_batches = batches

    def identity(self, arguments: Settings) -> Settings:
        """`arguments` are those of the DataModule's class, as far as they are known."""
        loader, contents, owner = self.loader, self.contents, self.owner
        identity: Settings = {"data.class_path": type(owner).__name__, "trainer.limit_train_batches": self.max_batches}
        identity["trainer.accumulate_grad_batches"] = self.accumulation
        if isinstance(owner, LightningDataModule) and not isinstance(owner, Loaders):
            settings = flatten(dict(owner.hparams) | arguments)
            settings |= {f"{name} (attribute)": x for name, x in vars(owner).items() if name not in _LIGHTNINGS_OWN}
            for name, value in settings.items():
                if name.split()[0].lstrip("_") not in FREE_SETTINGS:
                    decisive = _what_decides(value) if isinstance(value, DataLoader) else value
                    identity[f"data.{name}"] = contents.summary(decisive)
        identity[_TRAINING_SET] = contents.hash(_what_decides(loader))
        identity["data (its batch size)"] = getattr(loader, "batch_size", None)
        identity["data (its validation set)"] = contents.hash([_what_decides(one) for one in self.validation_loaders])
        return identity

    def config(self, arguments: Settings) -> Settings:
        return {} if isinstance(self.owner, LightningModule | Loaders) else class_config(self.owner, arguments)

    def is_reordered_by(self, key: str) -> bool:
        return key == _TRAINING_SET

    def notes(self) -> list[str]:
        if self.is_replayed:
            return []
        return [
            "The training loader is not a DataLoader over a map-style data set. To resume, it is read again from "
            "the start of the epoch, which is exact only if it repeats itself. With several devices, it must give each "
            "rank its own share."
        ]

    def plan(self, max_steps: int) -> list[str]:
        return []

    def start_at(self, step: int, position: Settings) -> None:
        """If the batch size has changed, the position is rounded up to a whole step."""
        self.seed, self.epoch = position["seed"], position["epoch"]
        self.batch = math.ceil(position["examples"] / self._batch_size / self.accumulation) * self.accumulation
        if self.has_exact_length and self.batch >= (self.n_batches or 0):
            self.epoch, self.batch = self.epoch + 1, 0

    def position(self, step: int) -> Settings:
        return {"seed": self.seed, "epoch": self.epoch, "examples": self.batch * self._batch_size}

    @property
    def _batch_size(self) -> int:
        return getattr(self.loader, "batch_size", None) or 1

    def divide(self, mesh: Mesh) -> tuple[int, int]:
        """The size of a micro-batch, and how many of them each rank takes per step."""
        if self.has_exact_length and self.loader.batch_sampler.batch_size % mesh.data_size:
            raise ZooError(f"The loader's batch_size is the global one, so it must divide among {mesh.sharers}.")
        return max(self._batch_size // mesh.data_size, 1), self.accumulation

    def splits_validation(self, mesh: Mesh) -> bool:
        """Whether the examples divide evenly. If not, each rank scores all, since Lightning would repeat some."""
        return all(
            type(one) is DataLoader
            and type(one.batch_sampler) is BatchSampler
            and type(one.batch_sampler.sampler) is SequentialSampler
            and len(one.sampler) % mesh.data_size == 0  # type: ignore[arg-type]
            for one in self.validation_loaders
        )

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[LightningDataModule | None]:
        """Yields the DataModule for `trainer.fit`. It is the user's own, with our loaders in place of its methods."""
        internals.skip_to_batch(trainer, self.epoch, self.batch)
        internals.use_distributed_sampler(trainer, self.splits_validation(mesh_of(trainer)))
        epochs = (_SizedEpochs if self.has_exact_length else _Epochs)(self, trainer)
        methods: dict[str, Any] = {"train_dataloader": lambda: epochs, "prepare_data": lambda: None}
        if self.validation is not None:
            methods["val_dataloader"] = lambda: self.validation
        if isinstance(self.owner, LightningDataModule):
            methods["setup"] = lambda stage: None
        trainer.callbacks.insert(0, _FollowPosition(self))  # type: ignore[attr-defined]
        with internals.patched(self.owner, methods):
            yield self.owner if isinstance(self.owner, LightningDataModule) else None


class Loaders(LightningDataModule):
    """Loaders that were handed to `fit` as they are."""

    def __init__(self, training: Any, validation: Any) -> None:
        super().__init__()
        self.training, self.validation = training, [] if validation is None else validation

    def train_dataloader(self) -> Any:
        return self.training

    def val_dataloader(self) -> Any:
        return self.validation


class _FollowPosition(internals.LeanCallback):
    def __init__(self, source: LoaderSource) -> None:
        self.source = source

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        epoch = trainer.current_epoch
        self.source.epoch, self.source.batch = (epoch + 1, 0) if trainer.is_last_batch else (epoch, index + 1)


class _Epochs:
    """Each iteration gives this rank the rest of the epoch that the source has reached."""

    def __init__(self, source: LoaderSource, trainer: Trainer) -> None:
        self.source, self.trainer = source, trainer

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.trainer)  # a forked rank learns its number after this object is made

    def __iter__(self) -> Iterator[Any]:
        source, loader = self.source, self.source.loader
        seed, first = mix(source.seed, source.epoch), source.batch
        seed_generators(seed)
        for part in _parts(loader):
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(seed)
            if hasattr(part, "set_epoch"):
                part.set_epoch(source.epoch)
        if source.is_replayed:
            batches = self._replayed(seed, first)
        else:
            batches = itertools.islice(self._seeded(seed), first, source.max_batches)
        for number, batch in enumerate(batches, start=first):  # the hooks that move a batch may draw numbers too
            seed_generators(mix(seed, self.mesh.data_rank, number, 1))
            yield batch
        seed_generators(seed)

    def _replayed(self, seed: int, first: int) -> Iterable[Any]:
        loader, rank, ranks = self.source.loader, self.mesh.data_rank, self.mesh.data_size
        order = [list(indices) for indices in itertools.islice(loader.batch_sampler, self.source.max_batches)]
        # A batch that does not divide goes whole to every rank, which gives the same mean.
        shares = [indices if len(indices) % ranks else indices[rank::ranks] for indices in order]
        tasks = [(mix(seed, number, rank), indices) for number, indices in enumerate(shares)][first:]
        kept = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
        options = {name: getattr(loader, name) for name in kept}
        batches = _SeededBatches(loader.dataset, loader.collate_fn)
        return DataLoader(batches, batch_size=None, sampler=tasks, collate_fn=_unchanged, **options)

    def _seeded(self, seed: int) -> Iterator[Any]:
        batches = iter(self.source.loader)
        for number in itertools.count():
            seed_generators(mix(seed, number, self.mesh.data_rank))
            try:
                yield next(batches)
            except StopIteration:
                return


class _SizedEpochs(_Epochs, Sized):
    def __len__(self) -> int:
        return self.source.n_batches or 0


class _SeededBatches(Dataset[Any]):
    """Item `(seed, indices)` is that batch, with any random augmentation drawn under the seed."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, task: tuple[int, list[int]]) -> Any:
        seed, indices = task
        seed_generators(seed)
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])


def class_config(owner: LightningModule | LightningDataModule, arguments: Settings) -> Settings:
    """A user's model or data as a config names it, with those of its arguments that are known and plain."""
    known = {name: value for name, value in (dict(owner.hparams) | arguments).items() if is_plain(value)}
    return {"class_path": f"{type(owner).__module__}.{type(owner).__qualname__}", "init_args": known}


def _unchanged(batch: Any) -> Any:
    return batch


def _parts(loader: Any) -> list[Any]:
    """A loader, its data set and its samplers, with None for each that it lacks."""
    dataset, batch_sampler = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
    return [loader, dataset, batch_sampler, getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))]


def _what_decides(loader: Any) -> Any:
    """The parts of a loader that decide its batches, apart from their size."""
    if not isinstance(loader, DataLoader):
        return loader
    sampler = loader.batch_sampler
    order = [sampler.sampler, sampler.drop_last] if type(sampler) is BatchSampler else sampler or loader.sampler
    return [type(loader), loader.dataset, loader.collate_fn, order]


def _one_rank_at_a_time() -> AbstractContextManager[Any]:
    """Ranks that start together must not download or write the same data at once."""
    if "LOCAL_RANK" in os.environ or "SLURM_LOCALID" in os.environ:
        return locked(Path(tempfile.gettempdir(), f"zoo-{getpass.getuser()}-prepare-data.lock"))
    return nullcontext()
