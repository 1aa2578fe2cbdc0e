"""Whether a difference between two variants is more than the noise of seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the width of the 95% interval; None for one seed

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "no verdict"
        return "within noise" if abs(self.mean) <= self.margin else "better" if self.mean < 0 else "worse"


def paired_difference(scores: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Student's interval over the differences between runs of the same seed. Lower scores are better."""
    differences = np.subtract(scores, baseline)
    count = len(differences)
    margin = t_critical(count - 1) * float(differences.std(ddof=1)) / math.sqrt(count) if count > 1 else None
    return Difference(float(differences.mean()), margin)


def t_critical(degrees: int) -> float:
    """The t that 95% of |T| stay under. With t = sqrt(degrees) tan(a), the density of a goes as cos(a)^(degrees-1)."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
