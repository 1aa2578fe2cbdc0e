"""A comparison's pictures. A variant has the same colour in all of them."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from zoo.files import write_figure
from zoo.lab.comparison.variant import Variant

_BAND = "val_bpb (band: lowest to highest seed)"


def curves(variants: list[Variant], path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    by_tokens, by_flops, by_time = figure.subplots(1, 3, sharey=True)
    for index, variant in enumerate(variants):
        runs = [outcome.rows for outcome in variant.outcomes if outcome.rows]
        seeds = [{row["step"]: row["val_bpb"] for row in rows if "val_bpb" in row} for rows in runs]
        if not seeds or not (steps := sorted(set(seeds[0]).intersection(*seeds))):
            continue
        scores, cost = [[seed[step] for seed in seeds] for step in steps], variant.cost
        per_step = {by_tokens: cost.tokens_per_step, by_flops: cost.flops_per_step, by_time: variant.step_seconds}
        for axes, unit in per_step.items():
            _band(axes, [step * (unit or math.nan) for step in steps], scores, index)
    by_tokens.set(xlabel="tokens", ylabel=_BAND)
    by_flops.set(xlabel="FLOPs")
    by_time.set(xlabel="seconds of training, at the table's speed")
    _save(figure, [variant.name for variant in variants], path)


def tuning(rungs: list[list[Variant]], path: Path) -> None:
    figure = Figure(figsize=(4 + 3 * len(rungs), 4.5), layout="constrained")
    panels = figure.subplots(1, len(rungs), sharey=True, squeeze=False)[0]
    for number, (axes, variants) in enumerate(zip(panels, rungs, strict=True), start=1):
        for index, variant in enumerate(variants):
            assert variant.search is not None
            scores, best = dict(sorted(variant.search.scores.items())), variant.search.best
            rates = {doublings: variant.rates(doublings)["model.lr"] for doublings in scores}
            axes.plot(list(rates.values()), list(scores.values()), ".-", color=f"C{index}")
            axes.plot(rates[best], scores[best], "o", color=f"C{index}", markersize=10, fillstyle="none")
            for doublings, score in scores.items():
                if score == math.inf:
                    axes.plot(rates[doublings], 0.98, "x", color=f"C{index}", transform=axes.get_xaxis_transform())
        axes.set_xscale("log", base=2)
        tried = {side.rates(point)["model.lr"] for side in variants if side.search for point in side.search.scores}
        if len(tried) <= 10:
            axes.set_xticks(sorted(tried))
        axes.xaxis.set_major_formatter("{x:.2g}")
        axes.set(xlabel="model.lr, with the other rates in step", title=f"rung {number}" if len(rungs) > 1 else "")
    panels[0].set_ylabel("val_bpb on the tuning seed (o chosen, x diverged)")
    _save(figure, _names(rungs), path)


def ladder(rungs: list[list[Variant]], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    losses, gains = figure.subplots(1, 2, sharex=True)
    for index in range(len(rungs[0])):
        if sound := [rung for rung in rungs if not (rung[index].diverged or rung[0].diverged)]:
            flops = [rung[index].flops for rung in sound]
            _band(losses, flops, [rung[index].scores for rung in sound], index)
            _band(gains, flops, [list(np.subtract(rung[0].scores, rung[index].scores)) for rung in sound], index)
    losses.set(xlabel="FLOPs", ylabel=_BAND)
    gains.set(xlabel="FLOPs", ylabel="gain over the baseline of the same rung")
    if losses.lines:
        losses.set_xscale("log")
    _save(figure, _names(rungs), path)


def _names(rungs: list[list[Variant]]) -> list[str]:
    return [variant.name for variant in rungs[0]]


def _band(axes: Axes, x: list[float], scores: list[list[float]], index: int) -> None:
    values = np.array(scores)  # (points, seeds)
    axes.plot(x, values.mean(1), ".-", color=f"C{index}")
    axes.fill_between(x, values.min(1), values.max(1), color=f"C{index}", alpha=0.25, linewidth=0)


def _save(figure: Figure, names: list[str], path: Path) -> None:
    lines = [Line2D([], [], color=f"C{index}") for index in range(len(names))]
    legend = figure.legend(lines, ["-"] * len(names), loc="outside upper center", ncols=3, frameon=False)
    for label, name in zip(legend.get_texts(), names, strict=True):  # so that neither _ nor $ means anything
        label.set(text=name, parse_math=False)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    write_figure(path, figure)
