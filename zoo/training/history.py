"""A run's rows of figures, and their text as metrics.csv."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from zoo.errors import ZooError
from zoo.files import write_text

Row = dict[str, float]

VALIDATION = ("val_loss", "val_perplexity", "val_bpb")
COLUMNS = ("step", "tokens", "seconds", "train_loss", "grad_norm", "lr", "tokens_per_second", "mfu", *VALIDATION)


class History:
    """Finished rows. A name that no earlier row has becomes a new column."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = list(rows)
        self._lay_out()

    @classmethod
    def parse(cls, text: str) -> Self:
        rows = csv.DictReader(io.StringIO(text, newline=""))
        return cls({name: _number(name, cell) for name, cell in row.items() if cell} for row in rows)

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def write(self, file: Path) -> None:
        write_text(file, self.text)

    def append(self, row: Row, file: Path | None) -> None:
        """Add a row, here and to the file, if one is given."""
        self.rows.append(row)
        if not row.keys() <= set(self._columns):
            self._lay_out()
            if file:
                self.write(file)
            return
        self._lines.append(self._as_csv([row]))
        if file:
            try:
                with file.open("a", encoding="utf-8", newline="") as stream:
                    stream.write(self._lines[-1])
            except OSError as error:
                raise ZooError(f"Could not write {file}: {error.strerror}.") from None

    def _lay_out(self) -> None:
        self._columns = list(dict.fromkeys([*COLUMNS, *(name for row in self.rows for name in row)]))
        self._lines = [self._as_csv([{name: name for name in self._columns}, *self.rows])]

    def _as_csv(self, rows: Iterable[dict]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


def _number(name: str, cell: str) -> float:
    return int(cell) if name in ("step", "tokens") else float(cell)
