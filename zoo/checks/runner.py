"""Running the checks on a model."""

import copy
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from zoo.checks.cases import LONG, MEDIUM, Breach, Case, Note, RunConditions, Skip
from zoo.checks.hosting import as_decoder, bodies_in, host
from zoo.checks.noisy_model import NoisyModel
from zoo.checks.table import CHECKS, Test
from zoo.components.roles import Block, Decoder, accepts
from zoo.errors import ZooError, locate
from zoo.registry import Part, find, is_built_in
from zoo.seeding import keeping_generators

_ASSUME_CAUSALITY = {"causality", "padding", "documents", "cache", "prefix"}
_FOR_ENCODERS = CHECKS.keys() - _ASSUME_CAUSALITY
_MOST_WORK = 1.5e9  # weights x tokens, for a case beyond those that every model gets


class CheckResult(NamedTuple):
    check: str
    verdict: str  # ok, FAILED or skipped
    detail: str = ""  # a note, the breach, or the reason for skipping
    concerns_run: bool = False  # whether the run, if there is one, meets the breach or the note


def check(subject: str | Callable[..., Part] | nn.Module, *inputs: Any, **keywords: Any) -> None:
    """Run the checks of `zoo check`, and raise an AssertionError that lists every breach. A note is a warning.

    Example:
        def test_my_mlp():
            zoo.check(partial(MyMLP, slope=2.0))

    Args:
        subject: A registered name, a part's class or a `functools.partial` of one, or any module that holds zoo's
            models or blocks. A module is not changed.
        inputs: With `keywords`, an example of a call of that module. It shows which masks each block is used with.
    """
    if not isinstance(subject, nn.Module):
        subject = host(find(subject) if isinstance(subject, str) else subject)()
    bodies = dict(bodies_in(subject))
    if not bodies:
        raise ZooError(f"{type(subject).__name__} holds no zoo.Block. To check a part, pass its class.")
    uses = _uses(subject, inputs, keywords) if inputs or keywords else {}
    failed, seen = [], set()
    for name, body in bodies.items():
        used = frozenset().union(
            *(kinds for block, kinds in uses.items() if f"{block}.".startswith(f"{name}.") or not name)
        )
        options = [
            [item for item in vars(one).items() if isinstance(item[1], int | float | str)] for one in body.modules()
        ]
        if (kind := (repr(body), repr(options), used)) in seen:  # another layer like it has been checked
            continue
        seen.add(kind)
        with keeping_generators():
            net = as_decoder(body, causal=used != {"encoder"})
        for result in run_checks(net, *(_FOR_ENCODERS if used == {"encoder"} else ())):
            line = f"{name + ', ' if name else ''}{result.check}: {result.detail}"
            if result.verdict == "FAILED" or (result.check in used and result.detail):
                failed.append(line)
            elif result.verdict == "ok" and result.detail:
                warnings.warn(line, stacklevel=2)
    if failed:
        raise Breach("\n".join(failed))


@keeping_generators()
def _uses(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, set[str]]:
    """For each block that a call of the model runs, the kinds of mask that it gets: causal, prefix or encoder."""
    model, uses = copy.deepcopy(model).eval(), defaultdict[str, set[str]](set)

    def note(name: str, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context = args[1] if len(args) > 1 else kwargs.get("context")
        causal, prefix = (
            (context.causal, context.in_prefix) if context else (kwargs.get("causal", True), kwargs.get("prefix"))
        )
        uses[name].add("encoder" if not causal else "causal" if prefix is None else "prefix")

    for name, block in model.named_modules():
        if isinstance(block, Block):
            block.register_forward_pre_hook(partial(note, name), with_kwargs=True)
    with torch.no_grad():
        model(*inputs, **keywords)
    return uses


def run_checks(net: Decoder, *only: str) -> Iterator[CheckResult]:
    """The result of every check, or of those named."""
    with keeping_generators():
        runner = Runner(as_decoder(net))
    for name in CHECKS:
        if not only or name in only:
            yield runner.run(name)


def own_parts(net: Decoder) -> list[str]:
    return sorted({type(m).__name__ for m in net.modules() if isinstance(m, Part) and not is_built_in(type(m))})


class Runner:
    """Runs checks on one model. Given a run's conditions, it first tries the cases that concern the run."""

    def __init__(self, net: Decoder, conditions: RunConditions | None = None) -> None:
        self.net, self.conditions = net, conditions
        self.seq_len = conditions.seq_len if conditions else net.context_length
        self.is_built_in = not own_parts(net)
        self.most_tokens = 0 if self.is_built_in else _MOST_WORK / max(sum(p.numel() for p in net.parameters()), 1)
        self.failed: set[str] = set()
        self.exceptions: dict[tuple[str, ...], str] = {}  # for each place that raised, the check that reported it
        with keeping_generators():
            self.noisy = NoisyModel(net, min(self.seq_len, LONG))

    @keeping_generators()
    def run(self, name: str) -> CheckResult:
        """The check's first breach. It is `ok` only if a trial ran, and none raised an already reported error."""
        if missing := [keyword for keyword in CHECKS[name].tests[0].keywords if not accepts(self.net, keyword)]:
            return CheckResult(name, "skipped", f"{type(self.net).__name__}.forward does not take {missing[0]}")
        cause = CHECKS[name].tests[0].unless
        why = f"it would repeat the breach of {cause!r}" if cause in self.failed else "it is only for parts of your own"
        skipped = CheckResult(name, "skipped", why)
        passed = noted = blocked = None
        for test, case, concerns_run in self._trials(name):
            try:
                if name == "bf16" or self.noisy.can_run(case):
                    test.function(self.noisy, case)
                    passed = CheckResult(name, "ok")
            except Skip as reason:
                skipped = CheckResult(name, "skipped", str(reason))
            except Note as note:
                noted = noted or CheckResult(name, "ok", str(note), concerns_run)
            except Exception as error:
                reporter = name if isinstance(error, Breach) else self.exceptions.setdefault(_origin(error), name)
                if reporter == name or concerns_run:
                    self.failed.add(name)
                    return CheckResult(name, "FAILED", _explain(error, case, CHECKS[name].advice), concerns_run)
                blocked = CheckResult(name, "skipped", f"the error under {reporter!r} stops this check too")
        return blocked or noted or passed or skipped

    def _trials(self, name: str) -> list[tuple[Test, Case, bool]]:
        """Each test with each of its cases, and whether a breach there concerns the run."""
        trials, run = [], self.conditions
        for test in CHECKS[name].tests:
            is_wanted = test.unless not in self.failed and (test.for_built_in or not self.is_built_in)
            if not is_wanted or not accepts(self.net, *test.keywords):
                continue
            for case in self._cases(test):
                concerns_run = run is not None and test.stops(run) and run.covers(case)
                if run is None or concerns_run or case.length <= max(MEDIUM, self.most_tokens):
                    trials.append((test, case, concerns_run))
        return sorted(trials, key=lambda trial: not trial[2])

    def _cases(self, test: Test) -> list[Case]:
        """The test's cases at the run's length. Long ones also go as far as the model's context."""
        cases = []
        for case in (*test.cases, *test.further):
            for limit in (self.seq_len, self.net.context_length) if case.length == LONG else (self.seq_len,):
                length = min(case.length, limit)
                rows = 3 if length <= MEDIUM else 1
                is_affordable = case in test.cases or rows * length <= self.most_tokens
                if is_affordable and (not case.packed or accepts(self.net, "documents")):
                    # If rows leak into each other, different layouts in each row would only report that leak again.
                    cases.append(replace(case, length=length, rows=rows, ragged="batch rows" not in self.failed))
        return list(dict.fromkeys(cases))


def _origin(error: Exception) -> tuple[str, ...]:
    """Identifies an exception by its type and place, since its message may vary from case to case."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return locate(error).removesuffix(str(error)), f"{last.filename}:{last.lineno}"


def _explain(error: Exception, case: Case, advice: str) -> str:
    what = str(error) if isinstance(error, Breach) else f"{locate(error).splitlines()[0].rstrip('.'):.300}"
    what = f"{what} ({case})" if str(case) else what
    return f"{what}. {advice}" if advice and isinstance(error, Breach) else what
