"""Reading the documents of a corpus's files, in pieces of bounded size."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from zoo.data.sources import Row, Source
from zoo.data.tables import columnar_rows, delimited_rows
from zoo.errors import ZooError, suggest

MAX_DEPTH = 100  # of lists and objects within a row
PREFERENCE_FIELDS = {  # the names of a rejected answer, each with that of the chosen one
    "rejected": "chosen",
    "rejected_response": "chosen_response",
    "rejected_messages": "messages",
    "non_preferred_output": "preferred_output",
}
PIECE = 2**16  # characters

# The last place before a word, or else after a line, where byte-level tokenizers end a token whatever surrounds it.
_LAST_BREAK = re.compile(r".*(?:\S(?= \S)|\S\n(?=\S))", re.DOTALL)


class Piece(NamedTuple):
    text: str
    before: str  # the document's previous character; none at its start


def read(sources: Iterable[Source], field: str) -> Iterator[Piece]:
    """A text file is one document. The other formats hold one per row, in `field`."""
    for source in sources:
        if source.format == "text":
            yield from _pieces(_text_chunks(source))
            continue
        for row in rows(source, field):
            text = _text_of(row, field)
            yield from _pieces(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def rows(source: Source, field: str, others: Sequence[str] = ()) -> Iterator[Row]:
    """Each row of a file that is not plain text, with its place. Of a table, only `field` and `others` are read."""
    if source.format in ("CSV", "TSV"):
        return delimited_rows(source, field, others)
    if source.format in ("Parquet", "Arrow"):
        return columnar_rows(source, field, others)
    return _json_array(source, field) if source.format == "JSON" else _json_lines(source, field)


def unused_columns(sources: Iterable[Source], field: str) -> set[str]:
    """The columns beside `field` in the first rows of the first file that has rows."""
    source = next((one for one in sources if one.format != "text"), None)
    first_rows = islice(rows(source, field), 100) if source else ()
    return {name for row in first_rows for name in row.values} - {field}


def is_blank(value: Any) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else value is None or value == []


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


def rejected_field(row: Row) -> str | None:
    return next((name for name in PREFERENCE_FIELDS if not is_blank(row.values.get(name))), None)


def refuse_preferences(row: Row) -> None:
    if name := rejected_field(row):
        raise ZooError(
            f"{row.place} has {name!r}, so it is preference data, but the corpus is not read as pairs. "
            "Keep pairs in files of their own, and leave data.field out."
        )


def _text_chunks(source: Source) -> Iterator[str]:
    line, last = 1, "\n"
    with source.open() as stream:
        chunk = stream.read(PIECE).removeprefix("\ufeff")
        while chunk:
            source.require_text(chunk, line)
            yield chunk
            line, last, chunk = line + chunk.count("\n"), chunk[-1], stream.read(PIECE)
    if last != "\n":  # editors differ on the final newline
        yield "\n"


def _json_lines(source: Source, field: str) -> Iterator[Row]:
    for number, line in enumerate(source.lines(), start=1):
        if line := line.removeprefix("\ufeff").strip():  # files that were joined have a BOM each
            place = f"{source.name}, line {number}"
            yield _as_row(_parse(line, source, number, "Write one whole object on each line."), place, field)


def _json_array(source: Source, field: str) -> Iterator[Row]:
    with source.open() as stream:
        text = stream.read().removeprefix("\ufeff")
    source.require_text(text, 1)
    for number, item in enumerate(_parse(text, source, 1, "Write one array, or one object on each line."), start=1):
        yield _as_row({field: item} if isinstance(item, str) else item, f"{source.name}, item {number}", field)


def _parse(text: str, source: Source, line: int, advice: str) -> Any:
    """JSON that starts on the given line."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ZooError(f"{source.name}, line {line} nests too deeply. The limit is {MAX_DEPTH} levels.") from None
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg}: column {error.colno}"
    except ValueError as error:  # a number with thousands of digits
        cause = str(error)
    raise ZooError(f"{source.name}, line {line} is not JSON ({cause}). {advice}")


def _as_row(value: Any, place: str, field: str) -> Row:
    if not isinstance(value, dict):
        raise ZooError(f'{place} is not a JSON object, such as {{"{field}": "..."}}.')
    return Row(place, value)


def _text_of(row: Row, field: str) -> str:
    place, values = row
    if field not in values:
        refuse_preferences(row)
        raise ZooError(f"{place} has no field {field!r}. Set --data.field. {suggest(field, values)}")
    text = values[field]
    if not isinstance(text, str):
        raise ZooError(f"{place}: {field!r} is {text!r:.40}, not text. Mend the row or set --data.field.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ZooError(f"{place}: {field!r} holds half a surrogate pair, {text[error.start]!a}. Remove it.") from None
    return text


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
