"""The DataModule: a corpus as batches, divided among ranks and micro-batches."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, Trainer

from zoo.components.roles import Decoder, accepts
from zoo.data.corpus import Corpus
from zoo.data.sampler import Batch, count_windows, gather, training_starts
from zoo.data.store import TokenStore, open_store
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer, Tokenizer
from zoo.errors import ZooError, require_positive, require_share, require_within


class TextData(LightningDataModule):
    """Text from files, tokenised once and served as windows.

    Args:
        path: A file, folder or glob of text, JSONL or Parquet; by default the standard library's source.
        val_path: Validation text, in place of a held-out share.
        val_share: The last share of the text, which is held out.
        field: The JSON field or Parquet column that holds the text.
        encoding: The files' text encoding.
        tokenizer: bytes, bpe (trained here), a hub name or a tokenizer.json.
        vocab_size: The size of a trained BPE; 4096 by default.
        seq_len: Tokens per sequence; the model's context_length by default.
        global_batch_size: Sequences per optimizer step, over all devices.
        micro_batch_size: The most sequences in one forward pass; by default a device's whole share.
        mask_documents: Whether attention stays within each document.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        val_path: str | Path | None = None,
        val_share: float = 0.1,
        field: str = "text",
        encoding: str = "utf-8",
        tokenizer: str | Tokenizer = "bytes",
        vocab_size: int | None = None,
        seq_len: int | None = None,
        global_batch_size: int = 16,
        micro_batch_size: int | None = None,
        mask_documents: bool = False,
    ) -> None:
        super().__init__()
        require_positive(seq_len=seq_len, global_batch_size=global_batch_size, micro_batch_size=micro_batch_size)
        require_share(val_share=val_share)
        if val_path is not None and val_share != Corpus.val_share:
            raise ZooError("data.val_path takes the place of data.val_share, so set only one of the two.")
        if vocab_size is not None:
            require_within(ByteTokenizer.vocab_size, 2**24, vocab_size=vocab_size)
            if tokenizer != "bpe":
                raise ZooError("data.vocab_size is the size of a trained BPE. Also set --data.tokenizer bpe.")
        paths = (None if given is None else str(given) for given in (path, val_path))
        self.corpus = Corpus(next(paths), next(paths), val_share, field, encoding)
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.seq_len, self.mask_documents = seq_len or 0, mask_documents
        self.global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size or global_batch_size
        self.seed = 0
        self.max_windows: int | None = None  # trains on the first windows alone

    @cached_property
    def store(self) -> TokenStore:
        if not isinstance(self._tokenizer, str):
            return open_store(self.corpus, self._tokenizer)
        if self._tokenizer == "bpe":
            return open_store(self.corpus, self._vocab_size or 4096)
        try:
            tokenizer = ByteTokenizer() if self._tokenizer == "bytes" else LibraryTokenizer.open(self._tokenizer)
        except ZooError as error:
            raise ZooError(f"data.tokenizer takes bytes, bpe, a hub name or a tokenizer.json.\n{error}") from None
        return open_store(self.corpus, tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.store.tokenizer

    @property
    def n_windows(self) -> int:
        windows = count_windows(len(self.store.train.tokens), self.seq_len)
        return min(windows, self.max_windows or windows)

    def options(self) -> dict[str, Any]:
        """The arguments that make this again, from any folder. A tokenizer that was given as an object is None."""
        return asdict(self.corpus.absolute()) | {
            "tokenizer": self._tokenizer if isinstance(self._tokenizer, str) else None,
            "vocab_size": self._vocab_size,
            "seq_len": self.seq_len,
            "global_batch_size": self.global_batch_size,
            "micro_batch_size": self.micro_batch_size,
            "mask_documents": self.mask_documents,
        }

    def fit_to(self, net: Decoder, training: bool = True) -> None:
        """Take the default `seq_len` from a model, and refuse one that does not suit this data."""
        self.seq_len = self.seq_len or net.context_length
        if self.seq_len > net.context_length:
            raise ZooError(f"data.seq_len ({self.seq_len}) exceeds the model's context_length ({net.context_length}).")
        if (size := getattr(net, "vocab_size", math.inf)) < self.tokenizer.vocab_size:
            raise ZooError(f"The model's vocab_size is {size}, but data.tokenizer has {self.tokenizer.vocab_size} ids.")
        if self.mask_documents and not accepts(net, "documents"):
            raise ZooError(f"data.mask_documents needs {type(net).__name__}.forward to take `documents`.")
        if training and not len(self.store.train.tokens) and (self.corpus.val_path or self.corpus.val_share == 1):
            raise ZooError("Validation takes all of the text. Lower data.val_share, or name another data.val_path.")
        if training and self.n_windows < 1:
            raise ZooError(
                f"{self.corpus} is too short: it has {len(self.store.train.tokens)} training tokens, and one sequence "
                f"takes {self.seq_len + 1}. Add text, or lower --data.seq_len (by default the context_length)."
            )
        if len(self.store.val.tokens) < 2:
            raise ZooError(f"{self.corpus} is too short to validate on. Add text, or raise --data.val_share.")

    def divide(self, world_size: int) -> tuple[int, int]:
        """The size of a micro-batch, and how many of them each rank takes per step."""
        share, left_over = divmod(self.global_batch_size, world_size)
        if left_over:
            raise ZooError(f"data.global_batch_size ({self.global_batch_size}) must divide among {world_size} devices.")
        micro = min(self.micro_batch_size, share)
        if share % micro:
            raise ZooError(f"data.micro_batch_size ({micro}) must divide a device's share of the batch ({share}).")
        return micro, share // micro

    def setup(self, stage: str) -> None:
        self.fit_to(self._attached.lightning_module.net, training=stage == "fit")  # type: ignore[arg-type]
        if stage == "fit":
            if self._attached.max_steps < 1:
                raise ZooError("Set the Trainer's max_steps: the schedule needs the length of the run.")
            _, self._attached.accumulate_grad_batches = self.divide(self._attached.world_size)

    def train_dataloader(self) -> "Batches":
        """The rest of the run, which Lightning sees as one epoch."""
        trainer = self._attached
        micro, per_step = self.divide(trainer.world_size)

        def batch(index: int) -> Batch:
            step, turn = divmod(index, per_step)
            first = step * self.global_batch_size + (trainer.global_rank * per_step + turn) * micro
            starts = training_starts(range(first, first + micro), self.n_windows, self.seq_len, self.seed)
            return gather(self.store.train.tokens, starts, self.seq_len, self._separator)

        indices = range(trainer.global_step * per_step, trainer.max_steps * per_step)
        return Batches(batch, indices, trainer.strategy.root_device)

    def val_dataloader(self) -> "Batches":
        """Every token once. All ranks take as many batches, since FSDP2 waits for each; the surplus is not scored."""
        trainer, tokens = self._attached, self.store.val.tokens
        seq_len = min(self.seq_len, len(tokens) - 1)
        starts = range(0, len(tokens) - 1, seq_len)
        size = min(self.micro_batch_size, math.ceil(self.global_batch_size / trainer.world_size))

        def batch(index: int) -> Batch:
            first = (index * trainer.world_size + trainer.global_rank) * size
            return gather(tokens, list(starts[first : first + size]) or [len(tokens)], seq_len, self._separator)

        return Batches(batch, range(math.ceil(len(starts) / size / trainer.world_size)), trainer.strategy.root_device)

    @property
    def _attached(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _separator(self) -> int | None:
        return self.tokenizer.end_of_text if self.mask_documents else None


@dataclass
class Batches:
    """`batch(index)` for each index. For CUDA, a thread prepares the next one in pinned memory."""

    batch: Callable[[int], Batch]
    indices: range
    device: torch.device

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Batch]:
        if self.device.type != "cuda" or not self.indices:
            yield from map(self.batch, self.indices)
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self.device,)) as thread:
            ahead = thread.submit(self._pinned, self.indices[0])
            for index in self.indices[1:]:
                ready, ahead = ahead.result(), thread.submit(self._pinned, index)
                yield ready
            yield ahead.result()

    def _pinned(self, index: int) -> Batch:
        tokens, targets, documents = self.batch(index)
        return Batch(tokens.pin_memory(), targets.pin_memory(), None if documents is None else documents.pin_memory())
