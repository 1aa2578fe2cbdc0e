"""Files of token ids as nanoGPT and llm.c write them, read where they lie."""

import hashlib
import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from zoo.data.corpus import Corpus
from zoo.data.sources import Source
from zoo.data.store_files import Split, TokenStore
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError

# llm.c's header is 256 int32: a magic number, a version and the number of tokens. nanoGPT's files have none.
_HEADER_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_MAGIC = range(20240101, 20250101)  # its files of weights and of evaluations start with a date too
_VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
_SAMPLES, _SAMPLE_LENGTH = 256, 4096


@dataclass(frozen=True)
class Shard:
    name: Path
    dtype: np.dtype
    offset: int  # in bytes
    length: int  # in tokens

    @classmethod
    def open(cls, source: Source, vocab_size: int) -> Self:
        size, (magic, version, length) = source.path.stat().st_size, _header(source)
        if magic in _LLM_C_MAGIC:
            if (magic, version) not in _LLM_C_DTYPES:
                raise ZooError(f"{source.name} is a file of llm.c, but not one of training tokens. Leave it out.")
            dtype, offset = np.dtype(_LLM_C_DTYPES[magic, version]), _HEADER_BYTES
        else:
            dtype, offset = np.dtype("<u2" if vocab_size <= 2**16 else "<u4"), 0
            length = size // dtype.itemsize
            first = np.fromfile(source.path, dtype, 1024)
            if dtype.itemsize == 2 and len(first) == 1024 and first.any() and not first[1::2].any():
                dtype, length = np.dtype("<u4"), size // 4  # every other number is the upper half of a wider id
        if size != offset + length * dtype.itemsize:
            raise ZooError(f"{source.name} does not hold a whole number of tokens, or not all. Copy it again.")
        return cls(source.name.absolute(), dtype, offset, length)

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        ids = np.fromfile(self.name, self.dtype, stop - start, offset=self.offset + start * self.dtype.itemsize)
        if len(ids) < stop - start:
            raise ZooError(f"{self.name} changed while it was being read. Train on a copy.")
        if ids.max(initial=0) >= vocab_size:
            raise ZooError(
                f"{self.name} holds the id {ids.max()}, but the tokenizer has only {vocab_size}. "
                "Name the one that wrote it, such as --data.tokenizer openai-community/gpt2."
            )
        return ids


class Shards:
    """Part of several files' ids, as one sequence. No file stays open, so there may be thousands."""

    def __init__(self, shards: list[Shard], vocab_size: int, part: slice = slice(None)) -> None:
        self._shards, self._vocab_size = shards, vocab_size
        self._starts = [0, *accumulate(shard.length for shard in shards)]
        self._places = range(self._starts[-1])[part]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, part: slice) -> np.ndarray:
        places, pieces = self._places[part], [np.empty(0, np.uint32)]
        at = places.start
        while at < places.stop:
            number = bisect_right(self._starts, at) - 1
            first, stop = self._starts[number], min(places.stop, self._starts[number + 1])
            pieces.append(self._shards[number].read(at - first, stop - first, self._vocab_size))
            at = stop
        return np.concatenate(pieces)


def holds_tokens(corpus: Corpus) -> bool:
    """Whether the corpus is token files. Beside other files, a .bin needs the name or the header of one."""
    binary = _binary(corpus.sources)
    is_plain = any(_header(one)[0] in _LLM_C_MAGIC or re.search("train|val", one.name.name) for one in binary)
    return is_plain or len(binary) == len(corpus.sources)


def open_token_files(corpus: Corpus, tokenizer: Tokenizer) -> TokenStore:
    """Validation is `val_path`, or else the files with `val` in their name, or else the last share of the tokens."""
    given = _binary(corpus.files["train"])
    named = [source for source in given if _VALIDATION.search(source.name.stem)]
    train = [source for source in given if source not in named] or given
    val = _binary(corpus.files["val"]) if corpus.val_path else [source for source in named if source not in train]
    if corpus.val_path and not (train and val):
        raise ZooError(f"{corpus} and {corpus.val_path} must both be token files, or neither.")

    size = tokenizer.vocab_size
    train_shards, val_shards = ([Shard.open(source, size) for source in sources] for sources in (train, val))
    if val:
        splits = Shards(train_shards, size), Shards(val_shards, size)
    else:
        cut = int(sum(shard.length for shard in train_shards) * (1 - corpus.val_share))
        splits = Shards(train_shards, size, slice(cut)), Shards(train_shards, size, slice(cut, None))
    held_out = f"{corpus.some(val)}" if val else f"the last {corpus.val_share:.0%}"
    summary = f"Read tokens in place from {corpus.some(train)}; validation is {held_out}."
    return TokenStore(tokenizer, _split(splits[0], tokenizer), _split(splits[1], tokenizer), summary)


def _split(tokens: Shards, tokenizer: Tokenizer) -> Split:
    """The files may be far too large to read through, so their hash and their bytes come from an even sample."""
    stride = max(_SAMPLE_LENGTH, len(tokens) // _SAMPLES)
    sample = np.concatenate([tokens[:0], *(tokens[at : at + _SAMPLE_LENGTH] for at in range(0, len(tokens), stride))])
    digest = hashlib.sha256(f"{len(tokens)}".encode() + sample.astype("<u4").tobytes()).hexdigest()[:16]
    text = tokenizer.decode(sample[~np.isin(sample, list(tokenizer.markers.ids.values()))].tolist())
    return Split(tokens, round(len(text.encode()) * len(tokens) / max(len(sample), 1)), digest)  # type: ignore[arg-type]


def _binary(sources: list[Source]) -> list[Source]:
    def is_binary(source: Source) -> bool:
        try:
            source.require_text(source.head(), 1)
        except ZooError:
            return True
        return False

    return [source for source in sources if source.name.suffix.lower() == ".bin" and is_binary(source)]


def _header(source: Source) -> list[int]:
    return [*np.fromfile(source.path, "<i4", 3).tolist(), 0, 0, 0][:3]
