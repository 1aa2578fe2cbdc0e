"""Learning from pairs of a chosen and a rejected answer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.batch import IGNORE, Batch
from zoo.components.roles import Decoder
from zoo.errors import ZooError, require_positive
from zoo.objectives.objective import Objective
from zoo.registry import register


@register
class DPO(Objective):
    """Raises the odds of each chosen answer over the rejected one, relative to the starting model.

    From "Direct Preference Optimization: Your Language Model is Secretly a Reward Model" (Rafailov et al., 2023).

    Args:
        beta: The factor on the log-ratios. A larger one keeps the model nearer to its start.
    """

    reads_pairs = uses_reference = True

    def __init__(self, d_model: int, vocab_size: int, *, beta: float = 0.1) -> None:
        super().__init__()
        require_positive(beta=beta)
        self.beta = beta

    def divisors(self, batch: Batch) -> dict[str, Tensor | int]:
        return dict.fromkeys(("train_loss", "val_accuracy"), len(batch.tokens) // 2)

    def forward(self, net: Decoder, batch: Batch) -> dict[str, Tensor]:
        return {"train_loss": self.loss(self._margins(net, batch)).sum()}

    def validate(self, net: Decoder, batch: Batch) -> dict[str, Tensor]:
        margins = self._margins(net, batch)
        return {"val_loss": self.loss(margins).sum(), "val_accuracy": (margins > 0).sum()}

    def loss(self, margins: Tensor) -> Tensor:
        """Each pair's loss, from how much more log-probability its chosen answer has gained than its rejected one."""
        return -F.logsigmoid(self.beta * margins)

    def _margins(self, net: Decoder, batch: Batch) -> Tensor:
        if len(batch.tokens) % 2:
            raise ZooError("DPO needs two rows for each pair: the chosen answer, and then the rejected one.")
        with self.reference.of(net) as start:
            at_first = self._log_probabilities(start, batch)
        gains = self._log_probabilities(net, batch) - at_first
        return gains[0::2] - gains[1::2]

    def _log_probabilities(self, net: Any, batch: Batch) -> Tensor:
        """The summed log-probability of each row's targets, (B,)."""
        rows = torch.arange(len(batch.targets), device=batch.targets.device)

        def by_row(logits: Tensor, targets: Tensor, row: Tensor) -> Tensor:
            losses = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
            return (losses * (row == rows[:, None])).sum(1)

        return -net.head.summed(self.hidden(net, batch), batch.targets, by_row, rows[:, None].expand_as(batch.targets))
