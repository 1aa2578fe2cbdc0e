"""One file of a corpus: which format it has, and how it opens."""

import bz2
import csv
import gzip
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from zoo.errors import ZooError, suggest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DEFAULT_FIELD = "text"
MAX_LINE = 2**26  # characters
_MAX_TITLE_LINES = 20

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_OPENERS: dict[str | None, Callable[..., Any]] = {
    None: open,
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),  # for `zstd --long`
}
_FORMATS = {
    ".jsonl": "JSON lines",
    ".ndjson": "JSON lines",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".tab": "TSV",
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
_SHARD_NUMBER = re.compile(r"(?<=\.[ct]sv)[._-]\d+(-of-\d+)?$")
_MAYBE_JSON_LINES = re.compile(r"\.(jl|jsonl|ndjson|jsonlines)\b", re.IGNORECASE)  # .jl is also Julia's


class Row(NamedTuple):
    place: str  # the file and the line, for messages
    values: dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: Path  # as the user knows it
    path: Path  # with links resolved
    encoding: str
    compression: str | None = None
    format: str = "text"
    delimiter: str = ","  # of a table
    title_lines: int = 0  # above a table's header

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Undecodable bytes arrive as lone surrogates, which lets `require_text` give their line."""
        try:
            stream = _OPENERS[self.compression](self.path, "rt", encoding=self.encoding, errors="surrogateescape")
        except LookupError:
            raise ZooError(
                f"data.encoding is {self.encoding!r}, which is no text encoding. Try utf-8 or cp1252."
            ) from None
        except OSError as error:
            raise ZooError(f"Could not read {self.name}: {error.strerror}.") from None
        try:
            with stream:
                yield stream
        except UnicodeError as error:
            raise ZooError(f"{self.name} is not {self.encoding} text ({error}). Set --data.encoding.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            kind = self.compression or "text"
            raise ZooError(f"{self.name} is not a whole {kind} file ({error}). Copy or download it again.") from None

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), start=1):
                if len(line) > MAX_LINE:
                    raise ZooError(
                        f"{self.name}, line {number} is longer than the limit of {MAX_LINE:,} characters. "
                        "Split the document."
                    )
                self.require_text(line, number)
                yield line.removeprefix("\ufeff") if number == 1 else line

    def require_text(self, text: str, line: int) -> None:
        """Refuse undecodable bytes and NULs in text that starts on the given line."""
        try:
            text.encode()
            bad = text.find("\0")
        except UnicodeEncodeError as error:
            bad = error.start
        if bad >= 0:
            line += text.count("\n", 0, bad)
            raise ZooError(
                f"{self.name}, line {line}: the byte 0x{ord(text[bad]) & 0xFF:02x} is not {self.encoding} text. "
                "Set --data.encoding (such as cp1252 or utf-16), or leave the file out if it is binary."
            )

    @cached_property
    def holds_ids(self) -> bool:
        """Whether it is a binary file of token ids. A .bin may be text too."""
        if (suffix := self.name.suffix.lower()) != ".bin":
            return suffix == ".npy"
        try:
            self.require_text(self.head(), 1)
        except ZooError:
            return True
        return self.name.with_suffix(".idx").exists()

    def head(self) -> str:
        with self.open() as stream:
            return stream.read(2**14).removeprefix("\ufeff")


def identify(name: Path, field: str | None, encoding: str) -> Source:
    """The extension decides, where it can. A link's counts when its target has none, as in the Hugging Face cache."""
    names = [name]
    while names[-1].is_symlink():
        names.append(names[-1].parent / names[-1].readlink())
    compression, kind = None, "text"
    for each in names:
        plain = Path(each.name.lower())
        if plain.suffix in _COMPRESSIONS:
            compression, plain = _COMPRESSIONS[plain.suffix], Path(plain.stem)
        kind = _FORMATS.get(Path(_SHARD_NUMBER.sub("", plain.name)).suffix, kind)

    source = Source(name, name.resolve(), encoding, compression, kind)
    if kind in ("CSV", "TSV"):
        return _as_table(source, field)
    if kind == "JSON" and not source.head().lstrip().startswith("["):
        return replace(source, format="JSON lines")
    if kind == "text":
        is_hinted = any(_MAYBE_JSON_LINES.search(each.name) for each in names)
        return replace(source, format=_format_by_content(source, field, is_hinted))
    return source


def column_in(header: list[str], field: str) -> int | None:
    """Where a table's header has the field. Spaces around a name do not count, nor does case unless it must."""
    for spelling in (str.strip, lambda name: name.strip().casefold()):
        names = [spelling(name) for name in header]
        if spelling(field) in names:
            return names.index(spelling(field))
    return None


def _as_table(source: Source, field: str | None) -> Source:
    """The delimiter is the one with which the header has the field. With no such header and no field given, text."""
    lines = source.head().split("\n")[: _MAX_TITLE_LINES + 1]
    headers = []
    for delimiter in "\t,;|" if source.format == "TSV" else ",;\t|":
        title_lines, header = _header(lines, delimiter, field or DEFAULT_FIELD)
        if column_in(header, field or DEFAULT_FIELD) is not None:
            return replace(source, delimiter=delimiter, title_lines=title_lines)
        headers.append(header)
    if field is None or not any(lines):
        return replace(source, format="text")
    source.require_text("\n".join(lines), 1)
    columns = [name[:40] for name in max(headers, key=len) or lines[:1]]
    raise ZooError(
        f"{source.name} has no column {field!r}. {suggest(field, columns)}\n"
        "Set --data.field, or leave it out to read the file as plain text."
    )


def _header(lines: list[str], delimiter: str, field: str) -> tuple[int, list[str]]:
    """A table's header, and how many lines stand above it: comments, titles, or Excel's `sep=;`."""
    is_first = True
    for number, line in enumerate(lines):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [cell for cell in cells if cell.strip()]
        has_field = column_in(names, field) is not None
        if not names or (line.startswith(("#", "sep=")) and not has_field):
            continue
        if len(names) > 1 or (is_first and has_field):  # a lone cell is otherwise a title
            return number, names
        is_first = False
    return 0, []


def _format_by_content(source: Source, field: str | None, is_hinted: bool) -> str:
    """Shards and blobs have all sorts of names, so the first line decides. In a .txt, only if a field is given."""
    if is_hinted:
        head = source.head().lstrip()
        if re.match(r"\[\s*\{", head):
            return "JSON"
        return "JSON lines" if re.match(r'(.*\n)?\{ *"', head) else "text"  # even if its first line is broken
    if (field is None and source.name.suffix.lower() == ".txt") or not source.head().lstrip().startswith("{"):
        return "text"
    with source.open() as stream:
        lines = (line.removeprefix("\ufeff") for line in iter(lambda: stream.readline(MAX_LINE), ""))
        first = next(line for line in lines if line.strip())
    try:
        return "JSON lines" if (field or DEFAULT_FIELD) in json.loads(first) else "text"
    except (ValueError, RecursionError):
        return "text"
