"""The logged figure by which runs are judged."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from zoo.batch import IGNORE, Batch
from zoo.components.roles import Decoder
from zoo.errors import ZooError
from zoo.lab.runner import Outcome
from zoo.objectives import Objective, cross_entropy
from zoo.runs.identity import Settings
from zoo.training.job import Job
from zoo.training.module import LanguageModel


class Metric(NamedTuple):
    name: str
    sign: int = 1  # -1 if higher is better

    def score(self, run: object, outcome: Outcome) -> float:
        """The run's final figure times the sign, so that lower is better. Infinite if it diverged."""
        if outcome.diverged:
            return math.inf
        self.require_among(outcome.rows[-1], run)
        value = outcome.rows[-1][self.name]
        return self.sign * value if math.isfinite(value) else math.inf

    def require_among(self, logged: Collection[str], run: object) -> None:
        if self.name not in logged:
            raise ZooError(
                f"{run} does not log {self.name} at its last step. It logs: {', '.join(sorted(logged))}.\n"
                "Name one of those with --metric, or log yours at every validation."
            )


@torch.no_grad()
def validated_loss(job: Job) -> Settings | None:
    """What a model's val_loss is: {} for the plain cross-entropy, or else its objective's settings. None if unknown.

    This adds noise to the model's weights, since at their initial values many different losses are equal.
    """
    if not isinstance(model := job.model, LanguageModel):
        return None
    net, objective = model.eval().net, model.objective
    for weight in net.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.1)
    if all(_is_cross_entropy(objective, net) for _ in range(3)):  # on one batch, another loss may be equal by chance
        return {}
    keys = ("model.objective", f"{type(objective).__name__} (its code)")
    return {key: value for key, value in job.run.identity.values.items() if key.startswith(keys)}


def _is_cross_entropy(objective: Objective, net: Decoder) -> bool:
    length = min(net.context_length, 16)
    batch = Batch(*torch.randint(net.used_vocab_size or 2, (2, 2, length)))
    batch.targets[0, : length // 2] = IGNORE  # a mean over rows then differs from one over tokens
    divisors = objective.divisors(batch)
    count = divisors.get("val_loss", divisors.get("train_loss", batch.n_targets))
    loss = objective.validate(net, batch).get("val_loss", math.nan) / count
    return math.isclose(loss, cross_entropy(net, batch), rel_tol=1e-5)
