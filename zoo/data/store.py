"""A corpus tokenised once, into memory-mapped files. docs/formats.md describes them."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from zoo.data.corpus import Corpus
from zoo.data.documents import Piece
from zoo.data.tokenizers import LibraryTokenizer, Tokenizer, rebuild
from zoo.errors import ZooError
from zoo.files import atomic, read_json

FORMAT = 1
BPE_SAMPLE = 2**26  # bytes; the trainer's memory grows with its input, so a larger split is sampled evenly
_BATCH = 2**20  # characters tokenised at once


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray
    n_bytes: int
    digest: str  # of the text and its document boundaries, whatever the tokenizer


@dataclass(frozen=True)
class TokenStore:
    tokenizer: Tokenizer
    train: Split
    val: Split


def open_store(corpus: Corpus, tokenizer: Tokenizer | int) -> TokenStore:
    """The corpus's tokens, built unless they are there. An integer stands for a BPE of that size, trained here."""
    wanted = tokenizer if isinstance(tokenizer, int) else tokenizer.describe()
    name = fingerprint([FORMAT, asdict(corpus.absolute()), wanted])
    stats = {str(file): file.stat() for files in corpus.files.values() for file in files}
    files = fingerprint({file: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for file, stat in stats.items()})

    folder = cache_folder() / name
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"Could not create {folder.parent}: {error.strerror}. Set ZOO_CACHE to a folder.") from None
    with FileLock(folder.with_suffix(".lock")):  # of several ranks, the first builds and the others find it built
        if not _is_current(folder, files):
            shutil.rmtree(folder, ignore_errors=True)
            _build(folder, files, corpus, _train_bpe(corpus, tokenizer) if isinstance(tokenizer, int) else tokenizer)
        return read_store(folder)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo"
    return Path(os.environ.get("ZOO_CACHE") or default) / "tokens"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_store(folder: Path) -> TokenStore:
    index = read_json(folder / "index.json")

    def split(name: str) -> Split:
        facts, dtype = index[name], index["dtype"]
        size = facts["tokens"]
        tokens = np.memmap(folder / f"{name}.bin", dtype, "r", shape=size) if size else np.empty(0, dtype)
        return Split(np.asarray(tokens), facts["bytes"], facts["digest"])

    return TokenStore(rebuild(index["tokenizer"]), split("train"), split("val"))


def _is_current(folder: Path, files: str) -> bool:
    try:
        index = read_json(folder / "index.json")
        width = np.dtype(index["dtype"]).itemsize
        whole = all(
            (folder / f"{name}.bin").stat().st_size == index[name]["tokens"] * width for name in ("train", "val")
        )
        return whole and index["files"] == files
    except (OSError, KeyError, ZooError):
        return False


def _progress(action: str, total: int) -> tqdm:
    return tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, disable=None)


def _train_bpe(corpus: Corpus, vocab_size: int) -> Tokenizer:
    stride = max(1, math.ceil(corpus.sizes["train"] / BPE_SAMPLE))
    with _progress("training a BPE", corpus.sizes["train"]) as bar:

        def texts() -> Iterator[str]:
            for _, piece in takewhile(lambda pair: pair[0] == "train", corpus.pieces()):
                bar.update(len(piece.text.encode()))
                yield piece.text

        return LibraryTokenizer.train(islice(texts(), 0, None, stride), vocab_size)


def _build(folder: Path, files: str, corpus: Corpus, tokenizer: Tokenizer) -> None:
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    index = {"format": FORMAT, "files": files, "dtype": dtype, "tokenizer": tokenizer.describe()}
    with _progress("tokenising", sum(corpus.sizes.values())) as bar, atomic(folder) as partial:
        partial.mkdir()
        for name in ("train", "val"):  # a split may have no text
            index[name] = _write_split(partial / f"{name}.bin", [], tokenizer, dtype, bar)
        for name, pairs in groupby(corpus.pieces(), key=lambda pair: pair[0]):
            index[name] = _write_split(partial / f"{name}.bin", (piece for _, piece in pairs), tokenizer, dtype, bar)
        (partial / "index.json").write_text(json.dumps(index), encoding="utf-8")


def _write_split(path: Path, pieces: Iterable[Piece], tokenizer: Tokenizer, dtype: str, bar: tqdm) -> dict[str, Any]:
    digest, n_bytes, between = hashlib.sha256(), 0, np.array([tokenizer.end_of_text], dtype).tobytes()
    with path.open("wb") as out:
        for batch in _batches(pieces):
            for piece, ids in zip(batch, _encode(batch, tokenizer), strict=True):
                if n_bytes and not piece.before:
                    out.write(between)
                    digest.update(b"\xff")  # no UTF-8 text holds this byte
                out.write(ids.astype(dtype).tobytes())
                digest.update(data := piece.text.encode())
                n_bytes += len(data)
                bar.update(len(data))
        return {"tokens": out.tell() // len(between), "bytes": n_bytes, "digest": digest.hexdigest()[:16]}


def _encode(batch: list[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Each piece behind the character before it: some tokenizers put a space ahead of whatever they are given."""
    for piece, ids in zip(batch, tokenizer.encode_many([piece.before + piece.text for piece in batch]), strict=True):
        lead = tokenizer.encode(piece.before) if piece.before else []
        is_apart = ids[: len(lead)].tolist() == lead
        yield ids[len(lead) :] if is_apart else tokenizer.encode_many([piece.text])[0]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
