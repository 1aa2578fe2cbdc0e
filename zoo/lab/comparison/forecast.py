"""A law of loss against compute, and its test on a rung that the fit has not seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zoo.lab.statistics import t_critical

FITTED_RUNGS = 3  # the fewest, since the law has three constants
TOLERANCE = 0.02  # the largest relative error of a prediction that holds
BEYOND = (4, 16)  # multiples of the largest rung's compute, to which a law that holds is extrapolated

_FLOORS = 1 - np.geomspace(1, 1e-3, 2000)  # those that are tried, as shares of the lowest loss


class Prediction(NamedTuple):
    """The predicted mean over the seeds, with a 95% interval. One seed on three rungs gives no interval."""

    loss: float
    low: float | None = None
    high: float | None = None

    def error(self, measured: float) -> float:
        return self.loss / measured - 1

    def holds(self, measured: float) -> bool:
        is_inside = self.low is not None and self.high is not None and self.low <= measured <= self.high
        return is_inside and abs(self.error(measured)) <= TOLERANCE


class PowerLaw:
    """loss = floor + a * flops^-b, fitted by least squares on the relative errors.

    Given the floor, log(loss - floor) is a straight line in log(flops). So each floor gets its own line, and the one
    with the smallest errors is the fit.

    Args:
        flops: Of each rung.
        losses: Of each rung, seed by seed. All are positive.
    """

    def __init__(self, flops: Sequence[float], losses: Sequence[Sequence[float]]) -> None:
        table = np.array(losses)
        self.seeds, self.degrees = table.shape[1], table.size - 3
        self.floors = _FLOORS * table.min()
        x, y = np.log(flops).repeat(self.seeds), np.log(table.ravel() - self.floors[:, None])  # y is (floors, runs)
        means = table.mean(1).repeat(self.seeds)
        weights = (1 - self.floors[:, None] / means) ** 2  # they turn an error of y into a relative error of the loss

        self.total = weights.sum(1)
        self.x_mean, self.y_mean = (weights * x).sum(1) / self.total, (weights * y).sum(1) / self.total
        x, y = x - self.x_mean[:, None], y - self.y_mean[:, None]
        self.x_squares = (weights * x**2).sum(1)
        self.slopes = (weights * x * y).sum(1) / self.x_squares
        self.errors = (weights * (y - self.slopes[:, None] * x) ** 2).sum(1)
        self.best = int(self.errors.argmin())

    def __str__(self) -> str:
        floor, slope = self.floors[self.best], self.slopes[self.best]
        factor = math.exp(self.y_mean[self.best] - slope * self.x_mean[self.best])
        return f"{floor:.4f} + {factor:.5g} x FLOPs^{slope:.5f}"

    def predict(self, flops: float) -> Prediction:
        """The interval spans every law that fits not significantly worse than the best (the profile likelihood)."""
        x = math.log(flops) - self.x_mean
        above = np.exp(self.y_mean + self.slopes * x)
        losses, least = self.floors + above, self.errors[self.best]
        if not self.degrees:
            return Prediction(float(losses[self.best]))
        slack = least * (1 + t_critical(self.degrees) ** 2 / self.degrees) - self.errors
        line_variances = above**2 * (1 / self.total + x**2 / self.x_squares)
        variances = line_variances + losses**2 / self.seeds  # plus the noise of the runs that are predicted
        centres, margins = losses[slack >= 0], np.sqrt((slack * variances)[slack >= 0])
        return Prediction(float(losses[self.best]), float((centres - margins).min()), float((centres + margins).max()))
