"""Tests of a model against its contract. A part is tested inside a small GPT. docs/checks.md describes them."""

from zoo.lab.checks.cases import Breach
from zoo.lab.checks.gate import require_trainable
from zoo.lab.checks.hosting import host, slot_of
from zoo.lab.checks.reach import Reach
from zoo.lab.checks.runner import Result, check, run_checks
from zoo.lab.checks.table import CHECKS

__all__ = ["CHECKS", "Breach", "Reach", "Result", "check", "host", "require_trainable", "run_checks", "slot_of"]
