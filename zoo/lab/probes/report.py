"""A probe's table, CSV files and plot."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zoo.files import write_figure, write_text
from zoo.lab.probes.examples import LONGER
from zoo.lab.probes.trial import Outcome, Trial
from zoo.lab.tables import Table, as_markdown, as_text, write_csv

Row = dict[str, Any]

COLUMNS = ["variant", "task", "accuracy", "long_accuracy"]
_TIE = 0.01  # accuracies this close count as equal


def write_report(trials: list[Trial], outcomes: list[Outcome], out: Path) -> str:
    """Write the files, and return the table with its notes."""
    rows = [
        {"variant": trial.variant, "task": trial.task_name, "rate": trial.rate} | asdict(outcome)
        for trial, outcome in zip(trials, outcomes, strict=True)
    ]
    pairs = dict.fromkeys((row["variant"], row["task"]) for row in rows)
    results = [best([row for row in rows if (row["variant"], row["task"]) == pair]) for pair in pairs]
    table, notes = _table(results), _notes(results, trials)
    write_csv(out / "results.csv", COLUMNS, results)
    write_csv(out / "trials.csv", [*COLUMNS, "rate", "steps"], rows)
    write_text(out / "report.md", "\n\n".join([as_markdown(table), "![Accuracy](accuracy.png)", *notes]) + "\n")
    _plot(results, out / "accuracy.png")
    return "\n".join([as_text(table), "", *notes])


def best(rows: list[Row]) -> Row:
    """The most accurate at the training length or, of several, the one that does best on the long examples."""
    finite = [row for row in rows if row["accuracy"] is not None]
    if not finite:
        return rows[0]
    highest = max(row["accuracy"] for row in finite)
    tied = [row for row in finite if row["accuracy"] >= highest - _TIE]
    return max(tied, key=lambda row: (row["long_accuracy"] or 0, row["accuracy"]))


def accuracies(outcome: Row) -> list[str]:
    if outcome["accuracy"] is None:
        return ["diverged", ""]
    return ["" if outcome[name] is None else f"{outcome[name]:.3f}" for name in ("accuracy", "long_accuracy")]


def _table(results: list[Row]) -> Table:
    rows = [[row["variant"], row["task"], *accuracies(row), f"{row['rate']:g}", str(row["steps"])] for row in results]
    return [[*COLUMNS, "rate", "steps"], *rows]


def _notes(results: list[Row], trials: list[Trial]) -> list[str]:
    rates = ", ".join(f"{rate:g}" for rate in sorted({trial.rate for trial in trials}))
    notes = [
        f"Each row is the best over the rates {rates}, on one seed. A high score shows that the architecture can do "
        "the task; a low one, only that it did not learn it here.",
        f"long_accuracy is at {LONGER} times the training length.",
    ]
    if any(row["accuracy"] is not None and row["long_accuracy"] is None for row in results):
        notes[-1] += " It is blank where the model cannot read so far, as with learned positions."
    return notes


def _plot(results: list[Row], path: Path) -> None:
    variants, tasks = (list(dict.fromkeys(row[name] for row in results)) for name in ("variant", "task"))
    figure = Figure(figsize=(3 + 2.2 * len(tasks), 1.4 + 0.55 * len(variants)), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    for axes, task in zip(panels, tasks, strict=True):
        for row in results:
            if row["task"] == task:
                _bars(axes, variants.index(row["variant"]), row)
        axes.set(title=task, xlim=(0, 1.25), xticks=[0, 0.5, 1], xlabel="accuracy")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(variants)), variants, parse_math=False)
    panels[0].invert_yaxis()
    labels = ["at the training length", f"at {LONGER} times that"]
    figure.legend(panels[0].containers[:2], labels, loc="outside upper center", ncols=2, frameon=False)
    write_figure(path, figure)


def _bars(axes: Axes, place: int, row: Row) -> None:
    """A missing score gets its reason in words, so that it is not taken for zero."""
    missing = "diverged" if row["accuracy"] is None else "cannot read so far"
    for name, offset, colour in (("accuracy", -0.2, "C0"), ("long_accuracy", 0.2, "C1")):
        bar = axes.barh(place + offset, row[name] or 0, height=0.38, color=colour)
        axes.bar_label(bar, [missing if row[name] is None else f"{row[name]:.2f}"], padding=3, fontsize=8)
