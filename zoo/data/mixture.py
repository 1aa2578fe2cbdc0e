"""Several corpora that take turns by their weights."""

import heapq
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice

import torch

from zoo.batch import Batch
from zoo.data.windows import Windows
from zoo.hashing import fingerprint, mix


class Mixture:
    """An epoch is as many windows as the corpora have together. Each corpus is validated separately."""

    def __init__(self, parts: list[Windows]) -> None:
        self.parts = parts
        weights = [Fraction(str(part.corpus.weight)) for part in parts]
        total = sum(weights)
        self.shares = [weight / total for weight in weights]
        self.n_training = sum(part.n_training for part in parts)
        self.mean_tokens = sum(share * part.mean_tokens for share, part in zip(self.shares, parts, strict=True))
        self.has_documents = any(part.has_documents for part in parts)
        self.train_digest = fingerprint([part.train_digest for part in parts])
        self.val_digest = fingerprint([[part.val_digest for part in parts], list(map(str, self.shares))])

    def training_batch(self, numbers: range, n_windows: int, seed: int) -> Batch:
        rows, turns = [], None
        for number in numbers:
            place = number if n_windows == self.n_training else number % n_windows
            if turns is None or place == 0:
                turns = self._turns(self.counts(place))
            _, turn, window = next(turns)
            part = self.parts[turn]
            rows.append(part.training_batch(range(window, window + 1), part.n_training, mix(seed, turn)))
        tokens, targets = torch.cat([row.tokens for row in rows]), torch.cat([row.targets for row in rows])
        documents = [torch.zeros_like(row.tokens) if row.documents is None else row.documents for row in rows]
        return Batch(tokens, targets, torch.cat(documents) if self.has_documents else None)

    def counts(self, n_windows: int) -> list[int]:
        """How many of a run's first windows each corpus gives.

        Those that are due a little earlier than `n_windows` can be counted at once, which leaves a few to go through.
        """
        earlier = max(0, n_windows - len(self.shares))
        counts = [math.floor(earlier * share + Fraction(1, 2)) for share in self.shares]
        for _, turn, window in islice(self._turns(counts), n_windows - sum(counts)):
            counts[turn] = window + 1
        return counts

    def epochs(self, n_windows: int) -> str:
        rows = zip(self.parts, self.shares, self.counts(n_windows), strict=True)
        each = [f"{n / part.n_training:.3g} of {part.corpus.name} ({float(share):.1%})" for part, share, n in rows]
        return f"Epochs in this run, with each corpus's share: {', '.join(each)}."

    def __str__(self) -> str:
        return f"a mixture of {', '.join(part.corpus.name for part in self.parts)}"

    def _turns(self, counts: list[int]) -> Iterator[tuple[Fraction, int, int]]:
        """(time, corpus, window) for the windows after `counts`. A corpus's window i is due at (i + 1/2) / share."""

        def queue(turn: int) -> Iterator[tuple[Fraction, int, int]]:
            return (((window + Fraction(1, 2)) / self.shares[turn], turn, window) for window in count(counts[turn]))

        return heapq.merge(*map(queue, range(len(counts))))
