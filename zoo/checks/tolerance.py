"""Telling a fault from a rounding error, which a steep function can amplify, and which can flip a router's choice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from zoo.checks.cases import Breach, Case
from zoo.checks.noisy_model import ROUNDING, NoisyModel, differs

FAR_OFF = 0.25  # in half precision. Sound parts stay within a few percent, except on tokens whose route flips.

TestFunction = Callable[[NoisyModel, Case], None]


def recurs(is_found: Callable[[Case], bool], case: Case) -> bool:
    """Whether a difference in fp32 is still there in fp64 or, if the model cannot run in that, on other tokens."""
    try:
        return is_found(replace(case, precision="fp64"))
    except Exception:
        return is_found(replace(case, draw=1))


def beyond_rounding(test: TestFunction) -> TestFunction:
    """Makes a test ignore a breach that rounding explains."""

    def fails(noisy: NoisyModel, case: Case) -> bool:
        try:
            test(noisy, case)
        except Breach:
            return True
        return False

    def confirmed(noisy: NoisyModel, case: Case) -> None:
        try:
            test(noisy, case)
        except Breach:
            # If half precision alone moves the logits far, it is for the check "bf16" to report.
            if error_of_half(noisy, case) <= FAR_OFF / 2 if case.is_half else recurs(partial(fails, noisy), case):
                raise

    return confirmed


def mismatches(got: Tensor, wanted: Tensor, case: Case) -> Tensor:
    """Where two ways to compute the same (B, T, vocab_size) logits disagree, (B, T)."""
    if not case.is_half:
        return differs(got, wanted, ROUNDING)
    errors = _relative_errors(got, wanted)
    return ~errors.isfinite() | ((errors > FAR_OFF) & (errors.median() > FAR_OFF))


def error_of_half(noisy: NoisyModel, case: Case) -> float:
    """How far a typical token's logits are from those in fp32. Some errors grow with the position."""
    errors = _relative_errors(noisy.baseline(case), noisy.baseline(replace(case, precision="fp32")))
    return float(max(errors.median(), errors[:, case.length // 2 :].median()))


def _relative_errors(got: Tensor, wanted: Tensor) -> Tensor:
    return (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-12)
