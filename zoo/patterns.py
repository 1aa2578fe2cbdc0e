"""Naming parameters by a pattern, such as `blocks.0.*`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn


def named_by(pattern: str, parameters: Mapping[str, nn.Parameter]) -> list[nn.Parameter]:
    """A module's name stands for all of its parameters."""
    patterns = (pattern, f"{pattern}.*")
    return [value for name, value in parameters.items() if any(fnmatchcase(name, one) for one in patterns)]
