"""The generated tasks, and the role that a user's task subclasses."""

import re

import torch
from torch import Tensor

from zoo.batch import IGNORE, Batch
from zoo.errors import ZooError
from zoo.registry import Component, register


class Task(Component):
    """Examples to train and score a model on. `--tasks` knows a class `SelectiveCopy` as `selective_copy`."""

    vocab_size: int  # tokens and answers are below this
    length = 32  # the most tokens in a training example
    steps = 1000  # the most steps of training at each rate
    scored_share = 1.0  # the last share of the positions, whose answers count. Earlier ones only teach.

    def sample(self, rows: int, length: int) -> Batch:
        """Random tokens and targets, both (rows, length). A target is the answer due at that token, or else -100.

        The generators of torch, numpy and Python are seeded before each call.
        """
        raise ZooError(f"{type(self).__name__} must implement sample(rows, length).")

    def guess(self, batch: Batch) -> Tensor:
        """The answer of a model that knows only the format: one for all, or (rows, 1). By default the commonest."""
        return batch.targets[batch.targets != IGNORE].mode().values


def task_name(cls: type[Task]) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()


@register
class Recall(Task):
    """Reads pairs of a key and a value, then gives the value of each key that is asked for.

    Multi-query associative recall, from "Zoology" (Arora et al., 2023): `a 4 b 7 | b a b` has the answers `7 4 7`.
    Each value is also taught to name its key, without which attention finds the solution late or never.
    """

    scored_share = 0.5

    def __init__(self, *, length: int = 32) -> None:
        self.length = _at_least(16, length)
        self.n_keys = length  # as many as the longest test has pairs
        self.vocab_size = 2 * self.n_keys

    def sample(self, rows: int, length: int) -> Batch:
        n_pairs = length // 4
        keys = _distinct(rows, n_pairs, self.n_keys)
        values = self.n_keys + torch.randint(self.n_keys, (rows, n_pairs))
        asked = torch.randint(n_pairs, (rows, length - 2 * n_pairs))
        batch = _example(_paired(keys, values), keys.gather(1, asked), values.gather(1, asked))
        batch.targets[:, 1 : 2 * n_pairs : 2] = keys
        return batch

    def guess(self, batch: Batch) -> Tensor:
        return _commonest_value(batch.tokens, n_pairs=batch.tokens.size(1) // 4)


@register
class Copy(Task):
    """Reads a string and a marker, then repeats the string.

    From "Repeat After Me" (Jelassi et al., 2024): `c a b | > c a` has the answers `c a b`.
    """

    vocab_size = 33  # 0 is the marker

    def __init__(self, *, length: int = 32) -> None:
        self.length = _at_least(16, length)

    def sample(self, rows: int, length: int) -> Batch:
        string = torch.randint(1, self.vocab_size, (rows, length // 2))
        return _example(string, _after_marker(string), string)


@register
class SelectiveCopy(Task):
    """Reads a few symbols scattered among blanks, then repeats them without the blanks.

    From "Mamba" (Gu and Dao, 2023): `. c . . a . | > c` has the answers `c a`. A longer example has more blanks.
    """

    vocab_size = 18  # 0 is the marker, and 1 the blank

    def __init__(self, *, length: int = 32) -> None:
        self.length = _at_least(16, length)

    def sample(self, rows: int, length: int) -> Batch:
        n_symbols = min(length, self.length) // 4
        symbols = torch.randint(2, self.vocab_size, (rows, n_symbols))
        blanks = torch.ones(rows, length - n_symbols, dtype=torch.int64)
        places = _distinct(rows, n_symbols, blanks.size(1)).sort().values
        return _example(blanks.scatter(1, places, symbols), _after_marker(symbols), symbols)


@register
class Parity(Task):
    """Says after each bit whether the ones so far are odd in number.

    As in "Unlocking State-Tracking in Linear RNNs Through Negative Eigenvalues" (Grazzi et al., 2024).
    `1 0 1 1` has the answers `1 1 0 1`.
    """

    vocab_size = 2
    scored_share = 0.5  # any model can learn the first few answers by heart

    def __init__(self, *, length: int = 32) -> None:
        self.length = _at_least(4, length)

    def sample(self, rows: int, length: int) -> Batch:
        bits = torch.randint(2, (rows, length))
        return Batch(bits, bits.cumsum(1) % 2)


@register
class MultiHop(Task):
    """Reads the values of keys and then aliases for the keys, and gives the value of each alias that is asked for.

    A lookup of two hops: `a 4 b 7 | x b y a | y x` has the answers `4 7`.
    The steps are taught too: each value names its key, and each key that follows an alias names its value.
    """

    scored_share = 0.5

    def __init__(self, *, length: int = 32) -> None:
        self.length = _at_least(32, length)
        self.n_keys = length // 2  # as many as the longest test has chains
        self.vocab_size = 3 * self.n_keys

    def sample(self, rows: int, length: int) -> Batch:
        n_chains = length // 8
        keys = _distinct(rows, n_chains, self.n_keys)
        aliases = self.n_keys + _distinct(rows, n_chains, self.n_keys)
        values = 2 * self.n_keys + torch.randint(self.n_keys, (rows, n_chains))
        order = _distinct(rows, n_chains, n_chains)  # of the aliases, so that a chain cannot be followed by position
        asked = torch.randint(n_chains, (rows, length - 4 * n_chains))

        facts = torch.cat([_paired(keys, values), _paired(aliases.gather(1, order), keys.gather(1, order))], 1)
        batch = _example(facts, aliases.gather(1, asked), values.gather(1, asked))
        batch.targets[:, 1 : 2 * n_chains : 2] = keys
        batch.targets[:, 2 * n_chains + 1 : 4 * n_chains : 2] = values.gather(1, order)
        return batch

    def guess(self, batch: Batch) -> Tensor:
        return _commonest_value(batch.tokens, n_pairs=batch.tokens.size(1) // 8)


def _at_least(least: int, length: int) -> int:
    if length < least:
        raise ZooError(f"length must be at least {least}, but is {length}.")
    return length


def _distinct(rows: int, count: int, below: int) -> Tensor:
    """So many different numbers in each row, in a random order."""
    return torch.rand(rows, below).argsort()[:, :count]


def _paired(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=2).flatten(1)


def _commonest_value(tokens: Tensor, n_pairs: int) -> Tensor:
    """Among the pairs with which each row starts."""
    return tokens[:, 1 : 2 * n_pairs : 2].mode(keepdim=True).values


def _after_marker(string: Tensor) -> Tensor:
    """What a model reads while it gives the string: token 0, then each answer once it has been given."""
    return torch.cat([torch.zeros_like(string[:, :1]), string[:, :-1]], 1)


def _example(facts: Tensor, questions: Tensor, answers: Tensor) -> Batch:
    return Batch(torch.cat([facts, questions], 1), torch.cat([torch.full_like(facts, IGNORE), answers], 1))
