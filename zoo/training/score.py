"""The validation figures."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric


class ValidationSet(NamedTuple):
    name: str = ""  # of a corpus in a mixture
    share: float = 1.0
    tokens_per_byte: float | None = None  # unknown for a loader of the user's own


class Score(Metric):
    """Loss, perplexity and bits per byte, from sums over tokens, so that batches and ranks may be of any sizes.

    `torchmetrics.Perplexity` would need the logits, which a large vocabulary never holds all at once.
    """

    full_state_update = False
    nats: Tensor
    lost: Tensor
    tokens: Tensor

    def __init__(self, sets: Sequence[ValidationSet] = ()) -> None:
        super().__init__()
        self.sets = sets = sets or [ValidationSet()]
        self.add_state("nats", torch.zeros(len(sets)), dist_reduce_fx="sum")
        self.add_state("lost", torch.zeros(len(sets)), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros(len(sets), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, mean_loss: Tensor, n_tokens: Tensor, loader: int = 0) -> None:
        at = loader if len(self.sets) > 1 else 0  # several loaders of the user's own are scored as one
        # Kahan's sum keeps fp32 exact over billions of tokens; some devices have no fp64.
        term = torch.where(n_tokens > 0, mean_loss.float() * n_tokens, 0) + self.lost[at]
        total = self.nats[at] + term
        self.lost[at] = term - (total - self.nats[at])
        self.nats[at] = total
        self.tokens[at] += n_tokens

    def compute(self) -> dict[str, Tensor]:
        """For a mixture, each corpus's loss, and the means that its shares weigh."""
        pairs = list(zip(self.sets, (self.nats / self.tokens).view(-1), strict=True))
        loss = torch.stack([one.share * loss for one, loss in pairs]).sum()
        figures = {"val_loss": loss, "val_perplexity": loss.exp()}
        bits = [one.share * loss * one.tokens_per_byte / math.log(2) for one, loss in pairs if one.tokens_per_byte]
        if len(bits) == len(pairs):
            figures["val_bpb"] = torch.stack(bits).sum()
        return figures | {f"val_loss_{one.name}": loss for one, loss in pairs if one.name}
