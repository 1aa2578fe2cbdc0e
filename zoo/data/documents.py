"""Finding a corpus's files, and reading their documents in pieces of bounded size."""

import glob
import gzip
import json
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from zoo.errors import ZooError, suggest

MAX_JSON_LINE = 2**26  # characters
PIECE = 2**16  # characters

# The last place before a word, or else after a line, where byte-level tokenizers end a token whatever surrounds it.
_LAST_BREAK = re.compile(r".*(?:\S(?= \S)|\S\n(?=\S))", re.DOTALL)


class Piece(NamedTuple):
    text: str
    before: str  # the document's previous character; none at its start


def find_files(path: str | None) -> list[Path]:
    """The files of a file, folder or glob, in a fixed order. By default, the standard library's top-level sources."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).resolve().glob("[!_]*.py"))
    if not path:
        raise ZooError("A data path is blank. Give a file, a folder or a glob.")
    given = Path(path).expanduser()
    matches = [str(given)] if given.exists() else glob.glob(str(given), recursive=True)  # noqa: PTH207
    if not matches:
        raise ZooError(f"No file matches {path}. A data path must be a file, a folder or a quoted glob.")
    # Unlike pathlib, glob leaves out hidden files and folders.
    inside = [name for match in matches for name in glob.glob(f"{glob.escape(match)}/**", recursive=True)]  # noqa: PTH207
    paths = sorted(map(Path, matches + inside))
    runs = {path.parent for path in paths if path.name == "run.json" and path.with_name(".lock").exists()}  # our own
    files = [file.resolve() for file in paths if not file.is_dir() and runs.isdisjoint(file.parents)]
    if not files:
        raise ZooError(f"{path} holds no files, apart from any hidden ones.")
    for file in files:
        if not file.is_file():
            raise ZooError(f"{file} is not a regular file. A corpus is read more than once, so save it to disk.")
    return list(dict.fromkeys(files))


def read(files: Iterable[Path], field: str, encoding: str) -> Iterator[Piece]:
    """A text file is one document. JSON lines and Parquet hold one per row, in `field`."""
    for file in files:
        kind = Path(file.name.lower().removesuffix(".gz")).suffix
        try:
            if kind == ".parquet":
                yield from _pieces_of_each(_parquet_rows(file, field))
                continue
            opener = gzip.open if file.suffix.lower() == ".gz" else open
            with opener(file, "rt", encoding=encoding, errors="surrogateescape") as stream:
                if kind in (".jsonl", ".ndjson", ".json"):
                    yield from _pieces_of_each(_json_rows(stream, file, field))
                else:
                    yield from _pieces(_text_chunks(stream, file))
        except LookupError:
            raise ZooError(f"data.encoding is {encoding!r}, which is no text encoding. Try utf-8 or cp1252.") from None
        except UnicodeError as error:
            raise ZooError(f"{file} is not {encoding} text ({error}). Set --data.encoding.") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ZooError(f"{file} is not a whole gzip file ({error}). Copy or download it again.") from None


def _text_chunks(stream: TextIO, file: Path) -> Iterator[str]:
    line, last = 1, "\n"
    chunk = stream.read(PIECE).removeprefix("\ufeff")
    while chunk:
        _require_text(chunk, stream, file, line)
        yield chunk
        line, last, chunk = line + chunk.count("\n"), chunk[-1], stream.read(PIECE)
    if last != "\n":  # editors differ on the final newline
        yield "\n"


def _json_rows(stream: TextIO, file: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_JSON_LINE + 1), ""), start=1):
        place = f"{file}, line {number}"
        if len(line) > MAX_JSON_LINE:
            raise ZooError(f"{place} is longer than the limit of {MAX_JSON_LINE:,} characters. Split the document.")
        _require_text(line, stream, file, number)
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        try:
            row = json.loads(line)
        except RecursionError:
            raise ZooError(f"{place} nests too deeply. Keep a line under 500 levels.") from None
        except ValueError as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ZooError(f"{place} is not JSON ({cause}). Write one whole object on each line.") from None
        if not isinstance(row, dict):
            raise ZooError(f'{place} is not a JSON object. Write one on each line, such as {{"{field}": "..."}}.')
        if field not in row:
            raise ZooError(f"{place} has no field {field!r}. Set --data.field. {suggest(field, row)}")
        yield _require_string(row[field], place, field)


def _parquet_rows(file: Path, field: str) -> Iterator[str]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ZooError(f"Reading {file} needs the parquet extra: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if field not in (columns := table.schema_arrow.names):
            raise ZooError(f"{file} has no column {field!r}. Set --data.field. {suggest(field, columns)}")
        values = (value for rows in table.iter_batches(256, columns=[field]) for value in rows[0].to_pylist())
        for number, value in enumerate(values, start=1):
            yield _require_string(value, f"{file}, row {number}", field)
    except pyarrow.ArrowException as error:
        raise ZooError(f"{file} is not a whole Parquet file. {error}") from None


def _require_text(text: str, stream: TextIO, file: Path, line: int) -> None:
    """Undecodable bytes arrive as lone surrogates, which lets the message give their line."""
    try:
        text.encode()
        bad = text.find("\0")
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise ZooError(
            f"{file}, line {line}: the byte 0x{ord(text[bad]) & 0xFF:02x} is not {stream.encoding} text. "
            "Set --data.encoding (such as cp1252 or utf-16), or leave the file out if it is binary."
        )


def _require_string(value: Any, place: str, field: str) -> str:
    if not isinstance(value, str):
        raise ZooError(f"{place}: {field!r} is {value!r:.40}, not text. Mend the row or set --data.field.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ZooError(f"{place}: {field!r} holds half a surrogate pair, {value[error.start]!a}. Remove it.") from None
    return value


def _pieces_of_each(documents: Iterable[str]) -> Iterator[Piece]:
    for text in documents:
        yield from _pieces(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _pieces(chunks: Iterable[str]) -> Iterator[Piece]:
    """One document's chunks, cut again where no token is split."""
    held = before = ""
    for chunk in chunks:
        if len(held) >= PIECE:
            cut = match.end() if (match := _LAST_BREAK.match(held)) else len(held)
            yield Piece(held[:cut], before)
            held, before = held[cut:], held[cut - 1]
        held += chunk
    if held:
        yield Piece(held, before)
