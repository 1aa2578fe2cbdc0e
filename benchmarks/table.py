"""The table that every benchmark prints."""

import platform
from typing import NamedTuple

import torch

from zoo.hardware import cpu_name


class Row(NamedTuple):
    measure: str
    ours: str
    baseline: str
    ratio: str


def show(rows: list[Row]) -> None:
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu_name()
    print(
        f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, Python {platform.python_version()}\n"
    )
    table = [Row("Measure", "zoo", "Baseline", "Ratio"), Row(*["---"] * 4), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
