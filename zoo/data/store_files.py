"""The files of one token store, and the checks that they are whole. docs/formats.md describes them."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.corpus import SPLITS
from zoo.data.tokenizers import Tokenizer, rebuild
from zoo.errors import ZooError
from zoo.files import read_json, write_text
from zoo.hashing import fingerprint

FORMAT = 1
MAX_LOST_SHARE = 0.01
ALWAYS_CHECKED = 2**28  # bytes; a larger file of ids is read through only if it was written to after its index
_CHUNK = 2**20  # bytes

Index = dict[str, Any]


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray
    n_bytes: int
    digest: str  # of the text and its document boundaries, whatever the tokenizer
    lost_share: float = 0.0  # of the bytes, which the tokenizer drops or turns into its unknown token


@dataclass(frozen=True)
class TokenStore:
    tokenizer: Tokenizer
    train: Split
    val: Split
    summary: str = ""  # how the corpus was understood

    @property
    def lost_share(self) -> float:
        """The share of the text that the tokenizer loses, in the split that loses more."""
        return max(self.train.lost_share, self.val.lost_share)

    @property
    def warning(self) -> str | None:
        """Why scores on these tokens cannot be trusted, if they cannot."""
        if self.lost_share <= MAX_LOST_SHARE:
            return None
        return (
            f"The tokenizer drops {self.lost_share:.0%} of the text or turns it into its unknown token, so the loss "
            "and bits per byte are too low. Use --data.tokenizer bytes or bpe, which keep all of it."
        )


def write_index(folder: Path, index: Index) -> None:
    write_text(folder / "index.json", json.dumps(index | {"checksum": fingerprint(index)}))


def read_index(folder: Path) -> Index:
    path = folder / "index.json"
    index = read_json(path)
    checksum = index.pop("checksum", None)  # zoo 0.1 wrote none
    is_sound = (
        index.get("format") == FORMAT
        and index.get("dtype") in ("<u2", "<u4")
        and all(_has_counts(index.get(split)) for split in SPLITS)
        and (checksum == fingerprint(index) or (checksum is None and "contents" not in index))
    )
    if not is_sound:
        raise _damaged(path, "a field is missing or wrong")
    return index


def read_store(folder: Path, index: Index | None = None, summary: str = "") -> TokenStore:
    index = index or read_index(folder)
    try:
        tokenizer = rebuild(index.get("tokenizer"))
    except ZooError as error:
        raise _damaged(folder / "index.json", str(error)) from None

    def split(name: str) -> Split:
        path, facts, dtype = folder / f"{name}.bin", index[name], np.dtype(index["dtype"])
        stat = path.stat()
        if stat.st_size != facts["tokens"] * dtype.itemsize:
            raise _damaged(path, "it has the wrong length")
        if stat.st_size <= ALWAYS_CHECKED or stat.st_mtime_ns > (folder / "index.json").stat().st_mtime_ns:
            crc = check_ids(path, dtype, tokenizer.vocab_size)
            if crc != facts.get("crc32", crc):
                raise _damaged(path, "its checksum does not match")
        tokens = np.memmap(path, dtype, "r") if stat.st_size else np.empty(0, dtype)
        return Split(np.asarray(tokens), facts["bytes"], facts["digest"], facts.get("lost_share", 0.0))

    return TokenStore(tokenizer, split("train"), split("val"), summary)


def check_ids(path: Path, dtype: np.dtype | str, vocab_size: int) -> int:
    """Refuse ids that are out of range, and return the file's checksum."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
            if (largest := np.frombuffer(chunk, dtype).max()) >= vocab_size:
                raise _damaged(path, f"it holds the id {largest}, but the tokenizer has only {vocab_size}")
    return crc


def _has_counts(facts: Any) -> bool:
    types = {"tokens": int, "bytes": int, "digest": str}
    return isinstance(facts, dict) and all(type(facts.get(name)) is kind for name, kind in types.items())


def _damaged(path: Path, cause: str) -> ZooError:
    return ZooError(f"{path} is damaged: {cause.removesuffix('.')}. Delete its folder, and it is built again.")
