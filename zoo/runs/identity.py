"""What makes two runs the same experiment. `zoo.training.identify` collects it from a model, its data and a trainer."""

import math
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from zoo.deferred import in_memory
from zoo.hashing import fingerprint
from zoo.runs.contents import tensor_hash

Settings = dict[str, Any]

RULES = 4  # raise it when a release changes what the same settings compute; `compare` then keeps older runs apart

DRAWN = "model (its starting weights)"
PRETRAINED = "model.pretrained (its weights)"
PARENT = "ckpt_path (the run that it was forked from)"
LIBRARY_ATTRIBUTE = "(library attribute)"  # ends a key that another version of that library may not have
MODULES = "model (its modules)"

_FEW_VALUES = 16  # the statistics of a smaller tensor say nothing
_SIGNS = 256  # how many values of a tensor a sketch samples


@dataclass(frozen=True)
class RunIdentity:
    """Everything that decides a run's weights, apart from its length. Messages show its keys to the user."""

    values: Settings
    optional: set[str] = field(default_factory=set)  # options at their defaults, which an older record may lack
    draws: Settings = field(default_factory=dict)  # a `Sketch` of each starting weight

    def changes(self, record: Settings) -> list[str]:
        """The keys in which a stored run differs."""
        stored = record["identity"]
        newer = [key for key in self.optional if not _holds(stored, key)] + self.unrecorded_in(record)
        return differences(stored | {key: self.values[key] for key in newer if key in self.values}, self.values)

    def unrecorded_in(self, record: Settings) -> list[str]:
        """The keys that the release which wrote a record did not yet store."""
        patterns = record.get("unrecorded", [])
        missing = [key for key in self.values if key not in record["identity"]]
        return [key for key in missing if any(fnmatchcase(key, pattern) for pattern in patterns)]

    def with_stored(self, record: Settings, *keys: str) -> Self:
        """A copy of this identity that has a stored run's values for these keys."""
        stored = record["identity"]
        values = {key: value for key, value in self.values.items() if key not in keys}
        values |= {key: stored[key] for key in keys if key in stored}
        return replace(self, values=values, draws=record.get("draws", {}) if DRAWN in keys else self.draws)

    def is_another_draw_of(self, record: Settings) -> bool:
        """Whether the starting weights differ from a stored run's only as two calls of the same constructors do."""
        stored = record.get("draws", {})
        if stored.keys() != self.draws.keys():
            return False
        pairs = [(Sketch(*stored[name]), Sketch(*ours)) for name, ours in self.draws.items()]
        differing = [(old, new) for old, new in pairs if old.hash != new.hash]
        has_evidence = any(new.size >= _FEW_VALUES for _, new in differing)
        return has_evidence and all(new.is_drawn_like(old) for old, new in differing)

    def folder_suffix(self) -> str:
        """A hash of the settings that are not at their defaults."""
        chosen = {key: value for key, value in self.values.items() if key not in self.optional}
        return fingerprint({key: float(value) if type(value) is int else value for key, value in chosen.items()})[:10]


class Sketch(NamedTuple):
    """Enough of a tensor to tell another random draw of it from a tensor that was scaled, set or trained."""

    hash: str
    size: int
    mean: float
    std: float
    signs: str  # in hex: which of some evenly spaced values lie above the mean

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        tensor = in_memory(tensor)
        if not tensor.numel():
            return cls(tensor_hash(tensor), 0, 0.0, 0.0, "0")
        values = (tensor.real if tensor.is_complex() else tensor).detach().flatten().float().nan_to_num(0, 0, 0)
        std, mean = torch.std_mean(values, correction=0)
        above = values[:: max(1, len(values) // _SIGNS)][:_SIGNS] > mean
        signs = sum(bit << place for place, bit in enumerate(above.tolist()))
        return cls(tensor_hash(tensor), len(values), mean.item(), std.item(), f"{signs:x}")

    def is_drawn_like(self, other: Self) -> bool:
        """Whether both could be draws from one distribution. Each bound is six standard errors wide."""
        if self.size != other.size:
            return False
        if self.size < _FEW_VALUES:
            return self.size == 1 or min(self.std, other.std) > 0
        std = max(self.std, other.std)
        shift, stretch = abs(self.mean - other.mean), abs(self.std - other.std)
        if self.signs == other.signs and max(shift, stretch) < 1e-6 * std:
            return True  # the same draw, as another processor rounds it
        sampled = min(self.size, _SIGNS)
        flips = (int(self.signs, 16) ^ int(other.signs, 16)).bit_count()
        is_independent = flips >= sampled / 2 - 3 * math.sqrt(sampled)
        error = std / math.sqrt(self.size)
        return is_independent and shift <= 6 * math.sqrt(2) * error and stretch <= 6 * error


def differences(old: Settings, new: Settings) -> list[str]:
    """The keys whose values differ. Where a part's class differs, options that only one class has are left out."""
    keys = [key for key in old | new if old.get(key) != new.get(key) or _holds(old, key) != _holds(new, key)]

    def follows_from_others(key: str) -> bool:
        return key.endswith(LIBRARY_ATTRIBUTE) or any(key.startswith(f"{other}.") for other in keys)

    return [key for key in keys if (key in old and key in new) or not follows_from_others(key)]


def causes(keys: list[str]) -> list[str]:
    """The changed keys that are worth showing, without those that a changed setting, seed or class explains."""
    settings = [key for key in keys if key != DRAWN and not key.endswith("attribute)")]
    if not any(key.startswith(("model.", "data.", "seed")) or is_code(key) for key in settings):
        return [key for key in keys if key != DRAWN] or keys
    if any(key.startswith("model.") for key in settings):
        settings = [key for key in settings if key != MODULES]
    if any(key.startswith(("data.", "seed")) for key in settings):  # a seed decides a random split
        settings = [key for key in settings if not key.endswith(" set)")]
    return settings


def is_code(key: str) -> bool:
    return key.endswith("(its code)")


def _holds(settings: Settings, key: str) -> bool:
    """Whether the key is there, with a value or with items of its own."""
    return key in settings or any(other.startswith(f"{key}.") for other in settings)
