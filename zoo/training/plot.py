"""A run's loss.png."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from zoo.files import write_figure


def plot_loss(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.13, top=0.96)
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    for name, style in (("train_loss", "-"), ("val_loss", "o-")):
        points = [row for row in rows if name in row]
        axes.plot([row["step"] for row in points], [row[name] for row in points], style, label=name)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    write_figure(path, figure)
