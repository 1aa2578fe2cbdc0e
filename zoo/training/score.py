"""The validation figures."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric


class Score(Metric):
    """Loss, perplexity and bits per byte, from sums over tokens, so that batches and ranks may be of any sizes.

    `torchmetrics.Perplexity` would need the logits, which a large vocabulary never holds all at once.
    """

    full_state_update = False
    nats: Tensor
    lost: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.tokens_per_byte: float | None = None  # unknown for a loader of the user's own
        self.add_state("nats", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("lost", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, mean_loss: Tensor, n_tokens: Tensor) -> None:
        # Kahan's sum keeps fp32 exact over billions of tokens; some devices have no fp64.
        term = torch.where(n_tokens > 0, mean_loss.float() * n_tokens, 0) + self.lost
        total = self.nats + term
        self.nats, self.lost = total, term - (total - self.nats)
        self.tokens += n_tokens

    def compute(self) -> dict[str, Tensor]:
        loss = self.nats / self.tokens
        figures = {"val_loss": loss, "val_perplexity": loss.exp()}
        if self.tokens_per_byte is not None:
            figures["val_bpb"] = loss * self.tokens_per_byte / math.log(2)
        return figures
