"""Tables as plain text, Markdown, LaTeX and CSV. A user's text stays text in all of them."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from zoo.files import write_text

Table = list[list[str]]  # the first row is the header

_MARKUP = re.compile(r"[\\`*<|&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")  # within a word, _ is no markup
_LATEX = {char: f"\\{char}" for char in "#$%&_{}"}
_LATEX |= {char: f"{{{char}}}" for char in "[*`"}  # the end of the row before would take [ or * as its argument
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


class Section(NamedTuple):
    title: str
    table: Table
    notes: list[str]
    picture: str | None = None


def write_sections(path: Path, sections: list[Section]) -> str:
    """Write a report in Markdown, and return it as plain text."""
    text, markdown = [], []
    for index, (title, table, notes, picture) in enumerate(sections):
        text += [f"{title}\n{'-' * len(title)}", as_text(table), "\n".join(notes)]
        markdown += [f"{'##' if index else '#'} {title}", _as_markdown(table), "\n".join(map(escaped, notes))]
        markdown += [f"![{title}]({picture})"] if picture else []
    write_text(path, "\n\n".join(filter(None, markdown)) + "\n")
    return "\n\n".join(filter(None, text))


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table]
    return "\n".join(line.rstrip() for line in lines)


def _as_markdown(table: Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]] if table else []
    return "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows)


def escaped(text: str) -> str:
    """Text for Markdown, anywhere but at the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def write_latex(path: Path, table: Table) -> None:
    """A tabular to `\\input`. Columns of numbers are set flush right."""
    header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in table)
    are_numbers = [all(re.match(r"[-+]?\d|$", cell) for cell in column) for column in zip(*table[1:], strict=True)]
    columns = "".join("r" if is_number else "l" for is_number in are_numbers)
    lines = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
    write_text(path, "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}", ""]))


def _as_latex(text: str) -> str:
    text = " ".join(text.split()).translate(str.maketrans(_LATEX))
    text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)  # a minus sign
    return re.sub("-(?=-)", "-{}", text)  # two hyphens would become a dash


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def inert(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
