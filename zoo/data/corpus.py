"""A corpus's text, divided into training and validation."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from zoo.data.documents import Piece, find_files, read
from zoo.errors import ZooError


@dataclass(frozen=True)
class Corpus:
    """Validation is `val_path`, or else the last `val_share` of the text's bytes, and so the same for any tokenizer."""

    path: str | None = None
    val_path: str | None = None
    val_share: float = 0.1
    field: str = "text"
    encoding: str = "utf-8"

    def __str__(self) -> str:
        return self.path or "the standard library's source"

    def absolute(self) -> "Corpus":
        return replace(
            self, path=self.path and _absolute(self.path), val_path=self.val_path and _absolute(self.val_path)
        )

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """A validation file that also lies under `path` is left out of training."""
        held_out = [] if self.val_path is None else find_files(self.val_path)
        left_out = set(held_out)
        return {"train": [file for file in find_files(self.path) if file not in left_out], "val": held_out}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of UTF-8 in each split. This reads every file, so a fault in any shows before the slow work."""
        train, val = (sum(len(piece.text.encode()) for piece in self._read(split)) for split in ("train", "val"))
        if self.val_path is not None and not val:
            raise ZooError(f"{self.val_path} holds no text. Give data.val_path a file with text in it.")
        if not train + val:
            raise ZooError(f"{self} is empty. Give data.path a file with text in it.")
        if self.val_path is None:
            val = train - int(train * (1 - self.val_share))
            train -= val
        return {"train": train, "val": val}

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The training text and then the validation text, each piece with the name of its split."""
        left = self.sizes["train"]
        for piece in self._read("train"):
            data = piece.text.encode()
            if 0 < left < len(data):
                head = data[:left].decode(errors="ignore")  # a character on the border goes to validation
                yield "train", Piece(head, piece.before)
                yield "val", Piece(piece.text[len(head) :], "")
            else:
                yield "train" if left > 0 else "val", piece
            left -= len(data)
        for piece in self._read("val"):
            yield "val", piece

    def _read(self, split: str) -> Iterator[Piece]:
        return read(self.files[split], self.field, self.encoding)


def _absolute(given: str) -> str:
    path = Path(given).expanduser()
    return str(path.absolute() if path.exists() else glob.escape(str(Path.cwd())) / path)  # or else it is a glob
