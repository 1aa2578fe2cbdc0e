"""A corpus of text as a source of batches."""

import math
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.components.roles import Decoder, accepts
from zoo.data.corpus import Corpus
from zoo.data.sampler import Batch, count_windows, gather, training_starts
from zoo.data.store import TokenStore, fingerprint, open_store
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer, Tokenizer
from zoo.errors import ZooError, require_share, require_within
from zoo.training.source import BatchSource
from zoo.values import coerced

# These arguments count towards a run's identity only through the text and the tokenizer that they give.
_SEEN_IN_THE_TOKENS = ("path", "val_path", "val_share", "field", "encoding", "tokenizer", "vocab_size")


class TextData(BatchSource):
    """Text from files, tokenised once and served as windows.

    Args:
        path: A file, folder or glob of text or of rows; by default the standard library's source.
        val_path: Validation text, in place of a held-out share.
        val_share: The last share of the text, which is held out.
        field: The field or column that holds the text; text by default.
        encoding: The files' text encoding.
        tokenizer: bytes, bpe (trained here), a hub name or a tokenizer.json.
        vocab_size: The size of a trained BPE; 4096 by default.
        seq_len: Tokens per sequence; the model's context_length by default.
        global_batch_size: Sequences per optimizer step, over all devices.
        micro_batch_size: The most sequences in one forward pass; by default a device's whole share.
        mask_documents: Whether attention stays within each document.
    """

    @coerced
    def __init__(
        self,
        path: str | Path | None = None,
        *,
        val_path: str | Path | None = None,
        val_share: float = 0.1,
        field: str | None = None,
        encoding: str = "utf-8",
        tokenizer: str | Path | Tokenizer = "bytes",
        vocab_size: int | None = None,
        seq_len: int | None = None,
        global_batch_size: int = 16,
        micro_batch_size: int | None = None,
        mask_documents: bool = False,
    ) -> None:
        super().__init__(seq_len, global_batch_size, micro_batch_size)
        require_share(val_share=val_share)
        if val_path is not None and val_share != Corpus.val_share:
            raise ZooError("data.val_path takes the place of data.val_share, so set only one of the two.")
        if vocab_size is not None:
            require_within(ByteTokenizer.vocab_size, 2**24, vocab_size=vocab_size)
            if tokenizer != "bpe":
                raise ZooError("data.vocab_size is the size of a trained BPE. Also set --data.tokenizer bpe.")
        paths = (None if given is None else str(given) for given in (path, val_path))
        self.corpus = Corpus(next(paths), next(paths), val_share, field, encoding)
        self._tokenizer: Any = tokenizer
        self._vocab_size = vocab_size
        self.mask_documents = bool(mask_documents)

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
        return self.store.tokenizer if isinstance(self._tokenizer, str) else self._tokenizer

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
        super().fit_to(net, training)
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

    def training_batch(self, numbers: range) -> Batch:
        starts = training_starts(numbers, self.n_windows, self.seq_len, self.seed)
        return gather(self.store.train.tokens, starts, self.seq_len, self._separator)

    @property
    def n_validation_windows(self) -> int:
        return len(self._validation_starts)

    def validation_batch(self, numbers: range) -> Batch:
        tokens, starts = self.store.val.tokens, self._validation_starts
        chosen = [starts[number] for number in numbers] or [len(tokens)]
        return gather(tokens, chosen, starts.step, self._separator)

    @property
    def tokens_per_byte(self) -> float:
        return len(self.store.val.tokens) / max(self.store.val.n_bytes, 1)

    def identity(self) -> dict[str, Any]:
        tokenizer = "bytes" if self.tokenizer.vocab_size == 257 else fingerprint(self.tokenizer.identity())
        given = {name: value for name, value in self.arguments().items() if name not in _SEEN_IN_THE_TOKENS}
        return given | {
            "path (its text)": self.store.train.digest,
            "val_path (its text)": self.store.val.digest,
            "tokenizer": tokenizer,
            "seq_len": self.seq_len,
            "global_batch_size": self.global_batch_size,
            "mask_documents": self.mask_documents,
        }

    def notes(self) -> list[str]:
        return [note for note in (self.store.summary, self.store.warning) if note]

    def was_misread(self) -> bool:
        return self.corpus.was_misread

    def __str__(self) -> str:
        return f"{self.corpus}, {len(self.store.train.tokens):,} + {len(self.store.val.tokens):,} tokens"

    @property
    def _validation_starts(self) -> range:
        """Every token is scored once."""
        n_targets = len(self.store.val.tokens) - 1
        return range(0, n_targets, min(self.seq_len, n_targets))

    @property
    def _separator(self) -> int | None:
        return self.tokenizer.end_of_text if self.mask_documents else None
