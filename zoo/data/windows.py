"""A corpus cut into numbered windows of one length. Validation leaves out every document that training holds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from zoo.batch import IGNORE, PADDING, Batch
from zoo.data.corpus import Corpus
from zoo.data.sampler import gather, pack, training_starts
from zoo.data.store_files import Concatenation, Ids, Split, TokenStore, digest_of, positions_of
from zoo.errors import ZooError

TOY_SIZE = 10  # with fewer distinct documents, a corpus may train without validation


def cut(corpora: list[Corpus], stores: list[TokenStore], seq_len: int, mask_documents: bool) -> list["Windows"]:
    parts: list[Windows] = []
    for corpus, store, is_seen in zip(corpora, stores, _seen_in_training(stores), strict=True):
        cls = PairWindows if corpus.kind == "pairs" else PackedWindows if corpus.is_packed else StreamWindows
        parts.append(cls(corpus, store, is_seen, seq_len, mask_documents))
    return parts


def _seen_in_training(stores: list[TokenStore]) -> list[np.ndarray]:
    """For each validation document of each store, whether the training split of any store has it too."""
    hashes = np.unique(np.concatenate([store.val.documents["hash"] for store in stores]))
    trained_bytes = np.full(len(hashes), -1)
    for store in stores if len(hashes) else ():
        documents = store.train.documents
        at = np.searchsorted(hashes, documents["hash"]).clip(max=len(hashes) - 1)
        is_match = hashes[at] == documents["hash"]
        np.maximum.at(trained_bytes, at[is_match], documents["bytes"][is_match])
    # The end of a text that is cut in two is seen only if training has more of that text than its start.
    return [
        trained_bytes[np.searchsorted(hashes, documents["hash"])] > np.where(documents["cut"], documents["cut"], -1)
        for documents in (store.val.documents for store in stores)
    ]


class Windows(ABC):
    n_training: int  # the windows in an epoch
    n_validation: int
    val_digest: str  # of the text, whatever the tokenizer

    def __init__(
        self, corpus: Corpus, store: TokenStore, is_seen: np.ndarray, seq_len: int, mask_documents: bool
    ) -> None:
        self.corpus, self.store, self.seq_len = corpus, store, seq_len
        self.has_documents = mask_documents or corpus.is_packed
        self.train_digest = store.train.digest
        self.is_seen = is_seen  # for each validation document
        self.is_all_seen = bool(len(is_seen) and is_seen.all())
        self.is_scored = ~is_seen
        self.mean_tokens: float = seq_len  # in a training window
        self._noun = f"{corpus.noun}s"
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Lay out the windows of both splits."""

    @abstractmethod
    def training_batch(self, numbers: range, n_windows: int, seed: int) -> Batch:
        """A run's windows with these numbers, if each of its epochs shuffles the first `n_windows`."""

    @abstractmethod
    def validation_batch(self, numbers: range) -> Batch:
        """The windows with these numbers. An empty range gives one window with no targets."""

    @abstractmethod
    def in_order(self) -> Iterator[tuple[str, list[int], list[bool]]]:
        """The samples in the order of the files: each one's place, its ids, and which of those are trained."""

    @property
    @abstractmethod
    def tokens_per_byte(self) -> float | None:
        """The tokens that validation scores, per byte of their text."""

    @property
    def _is_toy(self) -> bool:
        return not self.corpus.files["val"] and len(np.unique(self.store.train.documents["hash"])) < TOY_SIZE

    def require_enough(self, training: bool) -> None:
        """Refuse a corpus that has nothing to validate on or, for training, to train on."""
        if training and not len(self.store.train.tokens) and (self.corpus.val_path or self.corpus.val_share == 1):
            raise ZooError("Validation takes all of the text. Lower data.val_share, or name another data.val_path.")
        if self.is_all_seen and not self._is_toy:
            raise ZooError(
                f"Nothing of {self.corpus} is held out: all of its validation {self._noun} occur in training too. "
                "Remove the repeats, or name other data in data.val_path."
            )

    def notes(self) -> list[str]:
        """How the files were understood."""
        store, notes = self.store, [self.corpus.summary(self.store.n_documents)]
        if store.unused_columns:
            notes.append(f"Columns of {self.corpus} that are not used: {', '.join(store.unused_columns)}.")
        if self.is_all_seen:
            notes.append(f"Not validated: all of the validation {self._noun} occur in training too.")
        elif self.is_seen.any():
            seen, total = _count_rows(store.val.documents[self.is_seen]), _count_rows(store.val.documents)
            notes.append(f"Not scored, as they occur in training too: {seen:,} of {total:,} validation {self._noun}.")
        if len(store.val.tokens) and not len(store.val.documents):
            notes.append("The token files are too large to search for validation documents that occur in training.")
        return [*notes, store.warning] if store.warning else notes


class StreamWindows(Windows):
    """Consecutive windows of one stream of tokens."""

    def _prepare(self) -> None:
        store, tokenizer = self.store, self.store.tokenizer
        self._separator = tokenizer.start[0] if tokenizer.start else tokenizer.end_of_text
        # A model is given its start token, and never asked for it.
        self._given = [token for token in tokenizer.start if token != tokenizer.end_of_text]
        self._val = self._unseen_tokens() if self.is_seen.any() else store.val.tokens
        n_targets = len(self._val) - 1
        self._val_starts = range(0, n_targets, max(1, min(self.seq_len, n_targets)))  # each token is scored once
        # A window is seq_len + 1 tokens, and shares its last one with the next window.
        self.n_training = (len(store.train.tokens) - 1) // self.seq_len if self.seq_len else 0
        self.n_validation, self.val_digest = len(self._val_starts), store.val.digest

    def training_batch(self, numbers: range, n_windows: int, seed: int) -> Batch:
        starts = training_starts(numbers, n_windows, self.seq_len, seed)
        return self._gather(self.store.train.tokens, starts, self.seq_len)

    def validation_batch(self, numbers: range) -> Batch:
        starts = [self._val_starts[number] for number in numbers] or [len(self._val)]
        return self._gather(self._val, starts, self._val_starts.step)

    def in_order(self) -> Iterator[tuple[str, list[int], list[bool]]]:
        tokens = self.store.train.tokens
        for start in range(0, len(tokens) - 1, self.seq_len):
            ids = tokens[start : start + self.seq_len + 1].tolist()
            yield f"{self.corpus}, from token {start}", ids, [False, *(one not in self._given for one in ids[1:])]

    @cached_property
    def tokens_per_byte(self) -> float:
        n_bytes = self.store.val.n_bytes - int(self.store.val.documents["bytes"][self.is_seen].sum())
        n_given = len(positions_of(self._val, self._given)) if self._given else 0
        return (len(self._val) - n_given) / max(n_bytes, 1)

    def require_enough(self, training: bool) -> None:
        super().require_enough(training)
        if training and self.n_training < 1:
            raise ZooError(
                f"{self.corpus} is too short: it has {len(self.store.train.tokens)} training tokens, and one sequence "
                f"takes {self.seq_len + 1}. Add text, or lower --data.seq_len (by default the context_length)."
            )
        if not (self.n_validation or self.is_all_seen):
            raise ZooError(f"{self.corpus} is too short to validate on. Add text, or raise --data.val_share.")

    def __str__(self) -> str:
        return f"{self.corpus}, {len(self.store.train.tokens):,} + {len(self._val):,} tokens"

    def _unseen_tokens(self) -> Concatenation:
        """The stream that the other validation documents would give alone."""
        val = self.store.val
        places = [range(val.bounds[number], val.bounds[number + 1]) for number in np.flatnonzero(self.is_scored)]
        if places and self.is_seen[0]:  # nothing ends ahead of the first document
            places[0] = places[0][len(self.store.tokenizer.end) :]
        return Concatenation([(val.tokens, one) for one in places])

    def _gather(self, tokens: Ids, starts: list[int], seq_len: int) -> Batch:
        batch = gather(tokens, starts, seq_len, self._separator if self.has_documents else None)
        for token in self._given:
            batch.targets[batch.targets == token] = IGNORE
        return batch


class PackedWindows(Windows):
    """Whole samples packed into windows, in which only the answers are scored. Each sample is a document."""

    def _prepare(self) -> None:
        train, val = self.store.train, self.store.val
        train_lengths, val_lengths = self._room_needed(train), self._room_needed(val)
        self._lengths = np.concatenate([train_lengths, val_lengths])
        self.is_scored &= val_lengths <= self.seq_len
        self._training = self._pack(np.flatnonzero(train_lengths <= self.seq_len), train_lengths)
        first = len(train_lengths)  # the packing shuffles samples by their numbers in the whole corpus
        packed = self._pack(first + np.flatnonzero(self.is_scored), self._lengths)
        self._validation = [[number - first for number in window] for window in packed]
        # A few short conversations must not be padded to a context of thousands.
        self._val_length = max((int(val_lengths[row].sum()) for row in self._rows(self._validation)), default=1)
        self.n_training, self.n_validation = len(self._training), len(self._validation)
        self.val_digest = digest_of(val.documents[val_lengths <= self.seq_len])

    def _room_needed(self, split: Split) -> np.ndarray:
        """The length of a window that holds each sample. A sample's last token is only a target."""
        return np.diff(split.bounds) - 1

    def _pack(self, numbers: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
        """The samples in each window."""
        return pack(numbers, lengths, self.seq_len)

    def _rows(self, windows: list[list[int]]) -> list[list[int]]:
        """The samples in each row of the batch that these windows make."""
        return windows

    def _remark(self, number: int) -> str:
        return ""

    def training_batch(self, numbers: range, n_windows: int, seed: int) -> Batch:
        windows = [self._training[window] for window in training_starts(numbers, n_windows, 1, seed)]
        return _gather_samples(self.store.train, self._rows(windows), self.seq_len)

    def validation_batch(self, numbers: range) -> Batch:
        windows = [self._validation[window] for window in numbers] or [[]]
        return _gather_samples(self.store.val, self._rows(windows), self._val_length)

    def in_order(self) -> Iterator[tuple[str, list[int], list[bool]]]:
        for split, remark in ((self.store.train, ""), (self.store.val, " (validation)")):
            for number in np.flatnonzero(self._room_needed(split) <= self.seq_len):
                whole = slice(split.bounds[number], split.bounds[number + 1])
                place = self.corpus.place(int(split.documents["row"][number])) + self._remark(int(number)) + remark
                yield place, split.tokens[whole].tolist(), [False, *split.is_trained[whole][1:].tolist()]

    @cached_property
    def tokens_per_byte(self) -> float | None:
        val = self.store.val
        n_targets = sum(
            val.is_trained[val.bounds[n] + 1 : val.bounds[n + 1]].sum() for n in self.is_scored.nonzero()[0]
        )
        n_bytes = val.documents["bytes"][self.is_scored].sum()
        return float(n_targets / n_bytes) if n_bytes else None

    def require_enough(self, training: bool) -> None:
        super().require_enough(training)
        needs = [] if self.is_all_seen else [(self.n_validation, self.store.val, "validate", "raise")]
        needs += [(self.n_training, self.store.train, "train", "lower")] if training else []
        for n_windows, split, purpose, change in needs:
            if not n_windows:
                advice = f"Add some, or {change} --data.val_share."
                if len(split.documents):
                    advice = f"Raise --data.seq_len ({self.seq_len}): the longest needs {self._lengths.max()}."
                raise ZooError(f"{self.corpus} has no {self.corpus.noun} that fits to {purpose} on. {advice}")

    def notes(self) -> list[str]:
        summary, *notes = super().notes()
        store, total = self.store, self.store.n_documents
        summary += f" Validation has {_count_rows(store.val.documents[self.is_scored]):,}. Only the answers are scored."
        rows = np.concatenate([store.train.documents["row"], store.val.documents["row"]])

        def left_out(numbers: np.ndarray) -> str:
            return f"{len(numbers):,} of {total:,} {self._noun}, first {self.corpus.place(int(numbers[0]))}."

        if len(too_long := np.unique(rows[self._lengths > self.seq_len])):
            longest = f"The longest needs {self._lengths.max()}."
            notes.append(f"Left out as longer than data.seq_len ({self.seq_len}): {left_out(too_long)} {longest}")
        if len(marked := np.setdiff1d(np.arange(total), rows)):
            notes.append(f"Left out as marked not to be trained on: {left_out(marked)}")
        return [summary, *notes]

    def __str__(self) -> str:
        n_training = _count_rows(self.store.train.documents[self._room_needed(self.store.train) <= self.seq_len])
        return f"{self.corpus}, {n_training:,} + {_count_rows(self.store.val.documents[self.is_scored]):,} {self._noun}"


class PairWindows(PackedWindows):
    """A window is one preference pair, and takes two rows: the chosen sample, and then the rejected one."""

    def _prepare(self) -> None:
        super()._prepare()
        lengths = np.diff(self.store.train.bounds) - 1  # a batch of pairs has its padding cut off
        self.mean_tokens = float(lengths[self._training].sum()) / max(self.n_training, 1)

    def _room_needed(self, split: Split) -> np.ndarray:
        return super()._room_needed(split).reshape(-1, 2).max(1).repeat(2)

    def _pack(self, numbers: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
        return numbers.reshape(-1, 2).tolist()

    def _rows(self, windows: list[list[int]]) -> list[list[int]]:
        return [row for pair in windows for row in (pair[:1], pair[1:])]

    def _remark(self, number: int) -> str:
        return ", rejected" if number % 2 else ", chosen"


def without_padding(batch: Batch) -> Batch:
    """The batch cut to its longest row. That is rounded up, so that few shapes occur and ranks can split it."""
    assert batch.documents is not None
    length = math.ceil(int((batch.documents != PADDING).sum(1).max()) / 32) * 32
    return Batch(*(part[:, :length].contiguous() for part in (batch.tokens, batch.targets, batch.documents)))


def _gather_samples(split: Split, windows: list[list[int]], length: int) -> Batch:
    tokens, targets, documents = (np.full((len(windows), length), value, np.int64) for value in (0, IGNORE, PADDING))
    for row, window in enumerate(windows):
        at = 0
        for document, number in enumerate(window):
            whole = slice(split.bounds[number], split.bounds[number + 1])
            ids = split.tokens[whole].astype(np.int64)
            end = at + len(ids) - 1
            tokens[row, at:end] = ids[:-1]
            targets[row, at:end] = np.where(split.is_trained[whole], ids, IGNORE)[1:]
            documents[row, at:end] = document
            at = end
    return Batch(*map(torch.from_numpy, (tokens, targets, documents)))


def _count_rows(documents: np.ndarray) -> int:
    """A conversation may give several samples."""
    return len(np.unique(documents["row"]))
