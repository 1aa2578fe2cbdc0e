"""A corpus: its files, divided into training and validation."""

import glob
import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from zoo.data.documents import Piece, read, rows
from zoo.data.file_search import Found, by_split, find, shared_folder
from zoo.data.sources import DEFAULT_FIELD, Source
from zoo.errors import ZooError
from zoo.files import local_path

SPLITS = ("train", "val")
Kind = Literal["text", "conversations", "pairs", "token files", "rows of ids", "rows of ids and labels"]
_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Corpus:
    """Validation is `val_path`, or else the files that are named so, or else the last `val_share`.

    A `field` of None was not given. Rows are then read by `text`, and a table without that column is plain text.
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    val_share: float = 0.1
    field: str | None = None
    encoding: str = "utf-8"
    conversations: bool | None = None  # None leaves it to the first row
    name: str = ""  # in a mixture
    weight: float = 1.0
    # These two follow from the files. `corpora.resolve` sets them.
    kind: Kind = "text"
    without: frozenset[Path] = frozenset()  # files that belong to another corpus of the mixture

    def __str__(self) -> str:
        return str(self.path or "the standard library's source")

    def options(self) -> dict[str, Any]:
        """The settings that decide which text is read, with paths that hold from any folder."""
        paths = {"path": self.path and _absolute(self.path), "val_path": self.val_path and _absolute(self.val_path)}
        return paths | {"val_share": self.val_share, "field": self.field, "encoding": self.encoding}

    @property
    def column(self) -> str:
        return DEFAULT_FIELD if self.field is None else self.field

    @property
    def noun(self) -> str:
        """What it consists of, for messages."""
        if self.is_chat:
            return self.kind.removesuffix("s")
        return "row" if self.kind.startswith("rows") else "document"

    @property
    def is_chat(self) -> bool:
        return self.kind in ("conversations", "pairs")

    @property
    def is_packed(self) -> bool:
        """Whether its rows are kept whole in a window, and trained on only in part."""
        return self.is_chat or self.kind == "rows of ids and labels"

    @cached_property
    def files(self) -> dict[str, list[Source]]:
        """Under train, val and test; the last are not read. A file of `val_path` is never one for training."""
        named = by_split(self._found.sources)
        if self.val_path is None:
            return named
        val = find(self.val_path, self.field, self.encoding).sources
        held_out = {source.path for source in val}
        train, test = (
            [source for source in group if source.path not in held_out]
            for group in (named["train"], named["val"] + named["test"])
        )
        return {"train": train, "val": val, "test": test}

    @property
    def sources(self) -> list[Source]:
        return [*self.files["train"], *self.files["val"]]

    def split_rows(self, read: Callable[[list[Source], str], Iterator[_Row]]) -> Iterator[tuple[str, _Row]]:
        """The rows that `read` gives, each with its split. `val_share` is measured in rows."""
        n_training = sum(1 for _ in read(self.files["train"], self.column))
        if not self.files["val"]:
            n_training -= max(round(n_training * self.val_share), self.val_share > 0)
        for number, row in enumerate(read(self.sources, self.column)):
            yield "train" if number < n_training else "val", row

    def place(self, row: int) -> str:
        """The file and the line of the row with this number."""
        return next(islice((one for source in self.sources for one in rows(source, self.column)), row, None)).place

    @cached_property
    def documents(self) -> dict[str, np.ndarray]:
        """The hash and the bytes of each text in each split's files, (N, 2). Reading them finds bad input early.

        The hash leaves out spaces and line breaks, in which copies of a text often differ.
        """
        found = {}
        for split in SPLITS:
            pairs, digest = array("Q"), hashlib.sha256()
            for piece in read(self.files[split], self.column):
                if not piece.before:
                    pairs.extend((0, 0))
                    digest = hashlib.sha256()
                data = piece.text.encode()
                digest.update(data.translate(None, b" \t\r\n"))
                pairs[-2], pairs[-1] = int.from_bytes(digest.digest()[:8]), pairs[-1] + len(data)
            found[split] = np.asarray(pairs).reshape(-1, 2)
        return found

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of text in each split. `val_share` is measured in bytes, so no tokenizer changes the split."""
        train, val = map(self._bytes_in_files, SPLITS)
        if self.files["val"] and not val:
            raise ZooError(f"{self.files['val'][0].name} holds no text. Give data.val_path a file with text in it.")
        if not train + val:
            raise ZooError(f"{self} is empty. Give data.path a file with text in it.")
        kept = train if val else int(train * (1 - self.val_share))
        return {"train": kept, "val": val or train - kept}

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The training text and then the validation text, each piece with the name of its split."""
        left = self.sizes["train"]
        for piece, data in self._read_again("train"):
            if 0 < left < len(data):
                head = data[:left].decode(errors="ignore")  # a character on the border goes to validation
                yield "train", Piece(head, piece.before)
                yield "val", Piece(piece.text[len(head) :], "")
            else:
                yield "train" if left > 0 else "val", piece
            left -= len(data)
        for piece, _ in self._read_again("val"):
            yield "val", piece

    def summary(self, n_documents: int) -> str:
        """How the corpus was understood, in a line. The count comes from a token store, which saves reading it all."""
        files = self._list_files(self.sources)
        if self.kind == "token files":
            line = f"Read tokens in place from {files}"
        else:
            line = f"Read {_count(n_documents, self.noun)} from {files}{self._formats()}"
        if self.val_path is None and self.files["val"]:
            line += f". Validation is {self._list_files(self.files['val'])}"
        if self.files["test"]:
            line += f". Held out by name, and not read: {self._list_files(self.files['test'])}"
        if self.without:
            line += f". Left to another corpus: {self._list(sorted(self.without))}"
        return f"{line}. Skipped {self._list(self._found.skipped)}." if self._found.skipped else f"{line}."

    def changed(self) -> ZooError:
        return ZooError(f"{self} changed while it was being read. Wait until it is written, or train on a copy.")

    @cached_property
    def _found(self) -> Found:
        return find(self.path, self.field, self.encoding, self.without)

    def _bytes_in_files(self, split: str) -> int:
        return int(self.documents[split][:, 1].sum())

    def _read_again(self, split: str) -> Iterator[tuple[Piece, bytes]]:
        """The splits were measured on the first reading, so this one must give as much text."""
        left = self._bytes_in_files(split)
        for piece in read(self.files[split], self.column):
            data = piece.text.encode()
            left -= len(data)
            if left < 0:
                break
            yield piece, data
        if left:
            raise self.changed()

    def _formats(self) -> str:
        formats = Counter(source.format for source in self.sources)
        counted = ", ".join(f"{count:,} as {kind}" for kind, count in formats.items())
        text = f" as {self.sources[0].format}" if len(formats) == 1 else f": {counted}"
        if self.kind == "pairs":  # which have two fields
            return text
        if set(formats) != {"text"}:
            text += f", field {self.column!r}"
        elif self.field is not None:
            text += ", so data.field is not used"
        if any(source.format == "text" and source.name.suffix.lower() in (".csv", ".tsv") for source in self.sources):
            text += "; to read a table by its column, set data.field"
        return text

    def _list_files(self, sources: list[Source]) -> str:
        return f"{_count(len(sources), 'file')} ({self._list([source.name for source in sources])})"

    def _list(self, names: list[Path]) -> str:
        """The first few, without the folder that all of the corpus shares."""
        top = shared_folder(self._found.sources)
        short = [
            name.absolute().relative_to(top) if name.absolute().is_relative_to(top) else name.name for name in names[:3]
        ]
        return ", ".join(map(str, short)) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _absolute(given: str | Path) -> str:
    path = local_path(given)
    return str(path.absolute() if path.exists() else glob.escape(str(Path.cwd())) / path)  # or else it is a glob
