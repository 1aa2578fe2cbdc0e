"""The conditions under which the checks call a model, those of a run, and what a check can find."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

SHORT, MEDIUM, LONG = 8, 96, 1024  # tokens. In a short input, one token weighs more in any average over time.
TOTAL_STEPS = 100_000  # the `total` that the checks pass to a part's `begin_step`

Precision = Literal["fp32", "autocast", "bf16", "fp64"]  # autocast computes in bf16, from weights in fp32


class Breach(AssertionError):
    """A model broke its contract."""


class Note(Exception):
    """Something that the user should know, though it is no breach."""


class Skip(Exception):
    """A trial that does not apply to this model."""


@dataclass(frozen=True)
class Case:
    """The conditions of a call."""

    length: int = MEDIUM
    training: bool = False
    dropout: bool = False  # whether rates of zero are raised
    precision: Precision = "fp32"
    packed: bool = False  # whether a row holds several documents
    rows: int = 3
    ragged: bool = True  # whether padding and documents differ from row to row
    draw: int = 0  # which random tokens
    fixed_noise: int | None = None  # the phase of `FixedNoise`, if that replaces random numbers
    step: int | None = None  # for `begin_step`. By default it is the middle of the run, where no ramp is at zero.

    @property
    def is_half(self) -> bool:
        return self.precision in ("autocast", "bf16")

    def __str__(self) -> str:
        conditions = {
            "in training": self.training,
            "with dropout": self.dropout,
            f"on {self.length} tokens": self.length > MEDIUM,
            "under autocast": self.precision == "autocast",
            "with bf16 weights": self.precision == "bf16",
            "with documents": self.packed,
            f"at step {self.step} of {TOTAL_STEPS}": self.step is not None,
        }
        return ", ".join(words for words, holds in conditions.items() if holds)

    def documents(self) -> Tensor:
        """(rows, length) document numbers. Each row has four documents, one of them a single token."""
        shifts = torch.arange(self.rows)[:, None] * self.ragged
        starts = torch.tensor([self.length // 3, self.length // 3 + 1, self.length * 3 // 4]) + shifts
        return (torch.arange(self.length)[:, None] >= starts[:, None]).sum(-1)

    def is_token(self) -> Tensor:
        """(rows, length), false on left padding."""
        pads = torch.tensor([self.length // 2, 1, 3] if self.ragged else [3, 3, 3]).clamp(max=self.length - 1)
        return torch.arange(self.length) >= pads[: self.rows, None]


@dataclass(frozen=True)
class RunConditions:
    """The settings of a run that decide which faults of its model matter."""

    seq_len: int
    mask_documents: bool = False
    precision: str = "32-true"  # as Lightning spells it
    micro_batch_size: int = 2  # the rows of one call
    micro_batches: int = 1  # per step and rank
    ranks: int = 1
    activation_checkpointing: bool = False
    compared: bool = False  # whether `zoo compare` judges the model by this run

    @property
    def splits_batch(self) -> bool:
        return self.micro_batches * self.ranks > 1

    def covers(self, case: Case) -> bool:
        """Whether the run meets the case. A fault in fp32 counts in any precision. fp16 is tried as bf16."""
        is_half = "16" in self.precision
        half = "autocast" if self.precision.endswith("mixed") else "bf16"
        return (
            case.length <= self.seq_len
            and not case.dropout  # these cases add dropout that the run does not have
            and (self.mask_documents or not case.packed)
            and (not case.is_half or (is_half and case.precision == half))
        )
