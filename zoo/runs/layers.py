"""A run's statistics for each layer: layers.csv and layers.png."""

import math
from pathlib import Path

from zoo.files import write_figure
from zoo.runs.metrics import History

_SIZES = {
    "activation_rms": "activations (RMS)",
    "gradient_rms": "gradients (RMS)",
    "weight_rms": "weights (RMS)",
    "update_rms": "updates (RMS)",
}
_PANELS = _SIZES | {"max_attention_score": "largest attention score"}


class LayerHistory(History):
    """A row for each layer at each sampled step."""

    file_name = "layers.csv"
    first_columns = ("step", "layer", *_PANELS)
    whole_numbers = ("step", "layer")

    def plot(self, path: Path) -> None:
        """A panel for each statistic, with a line for each layer."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator, MaxNLocator

        layers = sorted({row["layer"] for row in self.rows})
        figure = Figure(figsize=(11, 6), dpi=80)
        figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, wspace=0.27, hspace=0.35)
        for place, (name, title) in enumerate(_PANELS.items(), start=1):
            axes = figure.add_subplot(2, 3, place, xlabel="step")
            axes.set_title(title, y=1)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            sizes = [row[name] for row in self.rows if name in _SIZES and 0 < row.get(name, 0) < math.inf]
            if sizes and max(sizes) > 30 * min(sizes):
                axes.set_yscale("log", nonpositive="mask")
                axes.yaxis.set_major_locator(LogLocator(numticks=6))
                axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:.3g}")  # matplotlib is slow to typeset powers of ten
            for layer in layers:
                rows = [row for row in self.rows if row["layer"] == layer]
                values = [row.get(name, math.nan) for row in rows]
                colour = colormaps["viridis"](0.9 * layer / max(layers[-1], 1))
                axes.plot([row["step"] for row in rows], values, ".-", color=colour, label=f"layer {layer}")
        listed = [*axes.lines[: -1 : math.ceil(len(layers) / 15)], axes.lines[-1]]
        figure.legend(handles=listed, loc="center", bbox_to_anchor=(0.85, 0.26), ncols=2, frameon=False)
        write_figure(path, figure)
