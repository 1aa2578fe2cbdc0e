"""A run's logged values: metrics.csv and loss.png."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from zoo.errors import ZooError
from zoo.files import write_figure, write_text

Row = dict[str, float]

VALIDATION = ("val_loss", "val_perplexity", "val_bpb")
COLUMNS = ("step", "tokens", "seconds", "train_loss", "grad_norm", "lr", "tokens_per_second", "mfu", *VALIDATION)


class History:
    """The rows of a CSV file. A name that no earlier row has becomes a new column."""

    file_name = "metrics.csv"
    first_columns: tuple[str, ...] = COLUMNS
    whole_numbers = ("step", "tokens")

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = list(rows)
        self._lay_out()

    @classmethod
    def parse(cls, text: str) -> Self:
        rows = csv.DictReader(io.StringIO(text, newline=""))
        kinds = dict.fromkeys(cls.whole_numbers, int)
        return cls({name: kinds.get(name, float)(cell) for name, cell in row.items() if cell} for row in rows)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The rows of a run folder, without a line that a kill cut short. A damaged file has none."""
        try:
            history = cls.parse((folder / cls.file_name).read_text("utf-8-sig").rpartition("\n")[0])
        except (OSError, ValueError, TypeError, csv.Error):
            return cls()
        return history if all("step" in row for row in history.rows) else cls()

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def last(self, name: str) -> Row | None:
        """The latest row that has this column."""
        return next((row for row in reversed(self.rows) if name in row), None)

    def best(self, after_step: int = -1) -> Row | None:
        """The row with the lowest validation loss. A fork counts only those after its parent's step."""
        rows = [row for row in self.rows if math.isfinite(row.get("val_loss", math.nan)) and row["step"] > after_step]
        return min(rows, key=lambda row: row["val_loss"], default=None)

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

    def plot(self, path: Path) -> None:
        """Draw the training and validation loss; for a model that logs neither, whatever it does log."""
        from matplotlib.figure import Figure

        logged = [name for name in self._columns if self.last(name)]
        names: list[str] = [name for name in ("train_loss", "val_loss") if name in logged]
        figure = Figure(figsize=(7, 4))
        figure.subplots_adjust(left=0.1, right=0.97, bottom=0.13, top=0.96)
        axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)" if "val_bpb" in logged else "loss")
        for name in names or [name for name in logged if name not in COLUMNS]:
            points = [row for row in self.rows if name in row]
            style = "o-" if name.startswith("val") else "-"
            axes.plot([row["step"] for row in points], [row[name] for row in points], style, label=name)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(loc="upper right")
        write_figure(path, figure)

    def _lay_out(self) -> None:
        self._columns = list(dict.fromkeys([*self.first_columns, *(name for row in self.rows for name in row)]))
        self._lines = [self._as_csv([{name: name for name in self._columns}, *self.rows])]

    def _as_csv(self, rows: Iterable[dict]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
