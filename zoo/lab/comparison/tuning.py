"""The search for a variant's best rates."""

import math
from dataclasses import dataclass, field

from zoo.lab.statistics import Choice

SEED = 1_000_000_000  # no verdict uses it
MAX_DOUBLINGS = 12


@dataclass
class RateSearch:
    """A grid of factors on the rates, counted in doublings, which grows until the best is inside it."""

    scores: dict[int, float] = field(default_factory=dict)  # infinite for a run that diverged

    @property
    def best(self) -> int:
        """Of tied rates, the highest wins, since rates that are too low all tie. If all diverged, the lowest wins."""
        lowest = min(self.scores.values())
        tied = [doublings for doublings, score in self.scores.items() if score == lowest]
        return min(tied) if lowest == math.inf else max(tied)

    def wanted(self) -> list[int]:
        """The points to try next. Two lie below the best, since far too high a rate can score well by luck."""
        near = [self.best - 2, self.best - 1, self.best + 1] if self.scores else [-1, 0, 1]
        return [point for point in near if point not in self.scores and abs(point) <= MAX_DOUBLINGS]

    @property
    def is_inside(self) -> bool:
        return abs(self.best) < MAX_DOUBLINGS

    @property
    def choice(self) -> Choice:
        best, runner_up = sorted(self.scores.values())[:2]
        below, above = (self.scores.get(self.best + side, math.inf) - best for side in (-1, 1))
        if not 0 < below + above < math.inf:
            return Choice(runner_up - best)
        return Choice(runner_up - best, (below - above) ** 2 / (8 * (below + above)))  # the dip of their parabola


@dataclass
class Confirmation(RateSearch):
    """Whether the factor that a smaller model found is still the best. The grid grows only if it is not."""

    given: int = 0

    def wanted(self) -> list[int]:
        middle = self.best if self.scores else self.given
        near = (middle - 1, middle, middle + 1)
        return [point for point in near if point not in self.scores and abs(point) <= MAX_DOUBLINGS]

    @property
    def miss(self) -> float:
        """What the best factor gains over the given one."""
        return 0.0 if self.best == self.given else self.scores[self.given] - self.scores[self.best]
