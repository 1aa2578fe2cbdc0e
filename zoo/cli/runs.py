"""`zoo runs`."""

import csv
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo.cli.arguments import Parser
from zoo.errors import ZooError, printable
from zoo.files import local_path
from zoo.lab.tables import as_text, inert
from zoo.runs.folder import stored_record
from zoo.runs.identity import DRAWN, PARENT, Settings, causes, differences
from zoo.runs.metrics import History


def parser() -> Parser:
    parser = Parser("runs", "[FOLDER ...] [options]", "zoo runs --csv > runs.csv")
    parser.add_argument(
        "folders", nargs="*", metavar="FOLDER", help="runs, or folders that hold some; runs/ by default"
    )
    parser.add_argument("--metric", default="val_loss", metavar="NAME", help="the score to show; val_loss by default")
    parser.add_argument("--csv", action="store_true", help="print CSV in place of a table")
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse(argv)
    records = {run: stored_record(run) for name in args.folders or ["runs"] for run in _runs_in(local_path(name))}
    if not records:
        raise ZooError(f"There is no run in {', '.join(args.folders) or 'runs/'}.")
    keys = _differing_keys([record for record in records.values() if record])
    rows = [_row(folder, record, args.metric, keys) for folder, record in records.items()]
    table = [
        ["run", "date", "state", "step", args.metric, "parent", *keys],
        *sorted(rows, key=lambda row: row[1] or ""),
    ]
    if args.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows([map(inert, row) for row in table])
    else:
        print(as_text([[_for_a_terminal(cell) for cell in row] for row in table]))


def _runs_in(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise ZooError(f"There is no folder {folder}.")
    for place, inner, files in os.walk(folder):
        inner.sort()
        if "run.json" in files or Path(place, "checkpoints", "last.ckpt").exists():
            yield Path(place)


def _settings(record: Settings) -> Settings:
    return record["identity"] | {"trainer.max_steps": record["max_steps"]}


def _differing_keys(records: list[Settings]) -> list[str]:
    """The settings in which a run differs from the first run, or from the one before it."""
    keys: dict[str, None] = {}
    for before, record in itertools.pairwise(records):
        for other in (records[0], before):
            ours, theirs = _settings(record), _settings(other)
            found = [key for key in differences(theirs, ours) if key != PARENT]
            if "unrecorded" in record or "unrecorded" in other:
                found = [key for key in found if key in ours and key in theirs]
            keys |= dict.fromkeys(causes(found))
    return sorted(keys, key=lambda key: key == DRAWN)


def _row(folder: Path, record: Settings, metric: str, keys: list[str]) -> list[Any]:
    if not record:
        return [str(folder), None, "unreadable", *[None] * (3 + len(keys))]
    date = record["starts"][0]["date"][:16].replace("T", " ") if record["starts"] else None
    score = (History.read(folder).last(metric) or {}).get(metric)
    parent = record["parent"] and f"{_run_of(Path(record['parent']['checkpoint']))} at step {record['parent']['step']}"
    return [str(folder), date, record["state"], record["step"], score, parent, *map(_settings(record).get, keys)]


def _run_of(checkpoint: Path) -> Path:
    place = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint
    return place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place


def _for_a_terminal(cell: Any) -> str:
    return f"{cell:.5g}" if isinstance(cell, float) else "-" if cell is None else printable(str(cell))
