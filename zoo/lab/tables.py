"""Tables as plain text, Markdown and CSV. A user's text stays text in all three."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from zoo.files import write_text

Table = list[list[str]]  # the first row is the header

_MARKUP = re.compile(r"[\\`*<|&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")  # an underscore between letters is none


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table]
    return "\n".join(line.rstrip() for line in lines)


def as_markdown(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in (header, ["---"] * len(header), *rows))


def escaped(text: str) -> str:
    """Text for Markdown, anywhere but at the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def write_csv(path: Path, columns: list[str], rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
