"""The same comparison at several sizes: how the variants grow, and what their gains do."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from zoo.errors import ZooError
from zoo.lab.comparison.variant import Variant
from zoo.lab.statistics import Choice, Difference, paired_difference
from zoo.models.build import weight_bytes
from zoo.plugins import load_plugins
from zoo.registry import Description

_WIDTH = re.compile(r"d_\w+|\w+_dim|\w+_rank")  # the names of options that grow with d_model


def larger_nets(variants: list[Variant], n_rungs: int) -> list[list[Description]]:
    """For each rung above the first, each variant's net. All widen by the factor that doubles the baseline."""
    for variant in variants:
        if variant.config["model"].get("pretrained"):
            raise ZooError(f"{variant.name}: a pretrained model has one size, so it cannot go on a --ladder.")
        if "d_model" not in variant.net["init_args"]:
            raise ZooError(f"{variant.name}: --ladder widens d_model, and this model has no such option.")
    load_plugins(variants[0].config["plugin"])

    baseline, factor, rungs = variants[0].net, 1.0, []
    for rung in range(1, n_rungs):
        candidates = [factor * 2 ** (step / 8) for step in range(3, 10)]  # weights grow with the width, or its square
        misses = [abs(math.log2(_growth(baseline, candidate)) - rung) for candidate in candidates]
        factor = _width(baseline, candidates[misses.index(min(misses))]) / baseline["init_args"]["d_model"]
        rungs.append([widened(variant.net, factor) for variant in variants])
    return rungs


def widened(net: Description, factor: float) -> Description:
    """The depth and the number of heads stay."""
    return _scaled(net, _width(net, factor) / net["init_args"]["d_model"])


def _width(net: Description, factor: float) -> int:
    """The nearest d_model whose heads have a size that rotations and kernels take."""
    d_model, n_heads = net["init_args"]["d_model"], net["init_args"].get("n_heads", 1)
    unit = n_heads * (8 if d_model >= 32 * n_heads else 4 if d_model >= 16 * n_heads else 2)
    return unit * max(round(d_model * factor / unit), d_model // unit + 1)


def _scaled(value: Any, factor: float, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _scaled(item, factor, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_scaled(item, factor) for item in value]
    return 2 * round(value * factor / 2) if type(value) is int and _WIDTH.fullmatch(name) else value


def _growth(net: Description, factor: float) -> float:
    before, after = weight_bytes(net), weight_bytes(widened(net, factor))
    return after / before if before and after else factor**2  # a model that has no skeleton cannot be weighed


def trend(rungs: list[list[Variant]], index: int, differences: list[Difference], verdicts: int) -> Difference:
    """How a variant's difference from the baseline changes per doubling of FLOPs: a line's slope, seed by seed."""
    sizes = np.log2([rung[0].flops for rung in rungs])
    weights = (sizes - sizes.mean()) / np.square(sizes - sizes.mean()).sum()
    slopes, baseline_slopes = (weights @ np.array([rung[side].scores for rung in rungs]) for side in (index, 0))
    from_tuning = float(np.abs(weights) @ [difference.tuning_margin for difference in differences])
    return paired_difference(slopes, baseline_slopes, verdicts, [Choice(grid_loss=from_tuning)])


def course_of_gain(rungs: list[list[Variant]], slope: Difference, differences: list[Difference]) -> str:
    """A slope within noise shows that a gain holds only if it also rules out a change by half of that gain."""
    if slope.verdict != "within noise":
        return "grows" if slope.verdict == "better" else "shrinks"
    doublings = math.log2(rungs[-1][0].flops / rungs[0][0].flops)
    largest_change = (abs(slope.mean) + (slope.margin or 0)) * doublings
    gain = abs(float(np.mean([difference.mean for difference in differences])))
    return "holds" if largest_change <= gain / 2 else "has no trend that these seeds can tell from noise"


class Match(NamedTuple):
    """The baseline's FLOPs for some loss, as a multiple of a variant's."""

    multiple: float
    bound: str = ""  # "<" or ">" if the loss lies beyond the sizes run

    def __str__(self) -> str:
        return f"{self.bound}{self.multiple:.2f}x"


def compute_to_match(baselines: list[Variant], loss: float, flops: float) -> Match:
    """Where the baseline first reaches the loss, on straight lines between its rungs over the log of FLOPs."""
    points = [(baseline.flops / flops, float(np.mean(baseline.scores))) for baseline in baselines]
    reached = next((index for index, (_, score) in enumerate(points) if score <= loss), None)
    if reached is None:
        return Match(points[-1][0], ">")
    if reached == 0:
        return Match(points[0][0], "<" if points[0][1] < loss else "")
    (less, above), (more, below) = points[reached - 1 : reached + 1]
    return Match(less * (more / less) ** ((above - loss) / (above - below)))
