"""Whether a difference between two variants is more than the noise of seeds and of tuning."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

LEVEL = 0.05  # the chance of any false verdict in a table
POWER = 0.8  # the chance of a verdict for a gain of the `detectable` size


class Choice(NamedTuple):
    """How close a variant's choice of rate was. The default stands for a rate that was given, not chosen."""

    lead: float = math.inf  # of the chosen rate over the runner-up, on the tuning seed
    grid_loss: float = 0.0  # what a rate between the grid's points might have gained


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the width of the interval; None for one seed
    detectable: float | None = None
    tuning_margin: float = 0.0  # the part of the margin that more seeds would not remove

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "no verdict"
        return "within noise" if abs(self.mean) <= self.margin else "better" if self.mean < 0 else "worse"


def paired_difference(
    scores: Sequence[float], baseline: Sequence[float], verdicts: int = 1, choices: Sequence[Choice] = ()
) -> Difference:
    """Student's interval over the differences between runs of the same seed. Lower scores are better.

    Args:
        scores: The variant's, seed by seed.
        baseline: The baseline's, on the same seeds.
        verdicts: How many the table has. They share the level equally (Bonferroni).
        choices: Those of the two sides, if they were tuned.
    """
    differences = np.subtract(scores, baseline)
    count, mean = len(differences), float(differences.mean())
    if count == 1:
        return Difference(mean, None)
    level, noise = LEVEL / verdicts, float(differences.std(ddof=1))

    # A rate is chosen on one seed. If noise picked the worse rate, every fresh seed loses alike, which would look like
    # a real difference. That loss is at most the noise of one seed, less the chosen rate's lead.
    luck = NormalDist().inv_cdf(1 - level / 2) * noise
    tuning_margin = max((max(0, luck - choice.lead) + choice.grid_loss for choice in choices), default=0.0)

    standard_error, t = noise / math.sqrt(count), t_critical(count - 1, 1 - level)
    margin, detectable = (errors * standard_error + tuning_margin for errors in (t, _detectable(count - 1, t)))
    return Difference(mean, margin, detectable, tuning_margin)


@cache
def _detectable(degrees: int, t: float) -> float:
    """The true difference, in standard errors, that passes the test in the share POWER of simulated comparisons."""
    draw, size = np.random.default_rng(0), 100_000
    margins = t * np.sqrt(draw.chisquare(degrees, size) / degrees)
    return float(np.quantile(margins + draw.normal(size=size), POWER))


@cache
def t_critical(degrees: int, confidence: float = 0.95) -> float:
    """The t that this share of |T| stays under. With t = sqrt(degrees) tan(a), a has the density cos(a)^(degrees-1)."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))
