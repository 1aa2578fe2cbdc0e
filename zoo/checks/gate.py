"""Refusing to train a model that fails a check, in `zoo fit`, `zoo compare` and `zoo probe`."""

from collections.abc import Iterable

import torch

from zoo.checks.cases import RunConditions
from zoo.checks.runner import CheckResult, Runner, own_parts
from zoo.checks.table import CHECKS
from zoo.components.roles import Decoder
from zoo.errors import ZooError, suggest


def require_trainable(
    net: Decoder, conditions: RunConditions, allowed: Iterable[str] = ()
) -> tuple[list[str], list[str]]:
    """Refuse a model with a breach that concerns the run, unless the name of that check is allowed.

    A model of built-in parts alone is only called once.

    Returns:
        Warnings of all else that was found, and the names of the allowed checks that the model fails.
    """
    allowed = {_check_named(name) for name in allowed}
    if not (own := own_parts(net)):
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if not has_hooks:  # a user's hook would mistake this call for one of the run
                net(torch.zeros(1, 1, dtype=torch.int64, device=next(net.parameters()).device))
        return [], []

    runner, subject = Runner(net, conditions), f"The model with {', '.join(own)}"
    warnings, breaches, refused = [], [], []
    for name, check in CHECKS.items():
        result = runner.run(name)
        if result.verdict == "ok" and result.detail and result.concerns_run:
            warnings.append(f"{subject} has a note from the check {name!r}: {result.detail}.")
        elif result.verdict == "FAILED" and name in allowed:
            breaches.append(name)
            warnings.append(f"{subject} {_fails(result)} That breach is allowed.")
        elif result.verdict == "FAILED" and not result.concerns_run:
            warnings.append(f"{subject} {_fails(result)} So {check.effect}; see `zoo check`.")
        elif result.verdict == "FAILED":
            refused.append(result)
            if name == "shape and dtype":  # the other checks would only repeat it
                break
    if refused:
        lines = [f"{subject} {_fails(refused[0])}", *(f"It also {_fails(result)}" for result in refused[1:3])]
        flags = " ".join(f"--allow_breach {result.check.replace(' ', '_')}" for result in refused)
        raise ZooError("\n".join([*lines, f"Fix it or, to train anyway, add {flags}."]))
    return warnings, breaches


def _fails(result: CheckResult) -> str:
    return f"fails the check {result.check!r}: {result.detail.rstrip('.')}."


def _check_named(name: str) -> str:
    """Underscores stand for spaces, so that a name needs no quotes on the command line."""
    spaced = str(name).replace("_", " ")
    if spaced not in CHECKS:
        advice = suggest(str(name), [check.replace(" ", "_") for check in CHECKS])
        raise ZooError(f"allow_breach takes the name of a check, not {name!r}. {advice}")
    return spaced
