"""The course of a comparison: time the variants, set their budgets, tune their rates, train every seed."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from zoo.errors import ZooError
from zoo.lab.comparison import tuning
from zoo.lab.comparison.folders import RunFolders, stored_outcome
from zoo.lab.comparison.timing import time_steps
from zoo.lab.comparison.trial import Trial, train
from zoo.lab.comparison.variant import Assemble, Outcome, Variant
from zoo.lab.workers import Workers

_SMALL_FLOPS_PER_STEP, _SMALL_PARAMETERS = 2e11, 5e7  # beyond these, one run makes good use of many cores
_BUDGET_ROUNDS = 5  # of timing, when the runs' lengths depend on it
_BUDGET_TOLERANCE = 0.05
_USUAL_GRID = 5  # points that a search takes
_START_SECONDS = 1.0  # of a run: building, saving, plotting


@dataclass
class Comparison:
    rungs: list[list[Variant]]  # for each size, the variants; the first is the baseline
    out: Path
    seeds: int
    tune: bool
    equal: str | None  # tokens, flops or seconds
    workers: Workers
    assemble: Assemble

    @property
    def variants(self) -> list[Variant]:
        return [variant for rung in self.rungs for variant in rung]

    def run(self) -> None:
        """Fill in every variant's outcomes, training only what the folder lacks."""
        self.folders, self.outcomes = RunFolders(self.out / "runs"), dict[Path, Outcome]()
        for rung in self.rungs:
            rounds = _BUDGET_ROUNDS if self.equal == "seconds" else 1
            time_steps(rung, self.assemble, self.workers, rounds, self.out / "timings.json")
        self._set_budgets()
        for warning in self.missed_budgets():
            print(warning)
        for variant in self.variants:
            variant.search = tuning.RateSearch() if self.tune else None

        trials = self._next_tuning()
        self._announce()
        while trials:
            self._train(trials)
            trials = self._next_tuning()
        trials = self._seeds(self.variants)
        self._train(trials)
        for trial in trials:
            trial.variant.outcomes.append(self.outcomes[trial.folder])

    def _set_budgets(self) -> None:
        """Only the number of steps changes, so each run still has a whole schedule."""
        smallest = self.rungs[0][0].cost.parameters
        for rung in self.rungs:
            baseline = rung[0]
            for variant in rung:
                variant.steps = round(variant.steps * baseline.cost.parameters / smallest)
            for variant in rung[1:] if self.equal else ():
                own, base = (_step_cost(side, self.equal) for side in (variant, baseline))
                variant.steps = max(1, round(baseline.steps * base / own)) if own and base else baseline.steps

    def missed_budgets(self) -> Iterator[str]:
        """Steps are whole, so a run of very few cannot cost what the baseline does."""
        for baseline, *others in self.rungs if self.equal else ():
            for variant in others:
                own, base = (side.steps * (_step_cost(side, self.equal) or 0) for side in (variant, baseline))
                if own and base and abs(own / base - 1) > _BUDGET_TOLERANCE:
                    yield (
                        f"The costs are not equal: in whole steps, {variant.name} costs {own / base:.2f} times "
                        "the baseline. Raise trainer.max_steps."
                    )

    def _seeds(self, variants: list[Variant]) -> list[Trial]:
        trials = [Trial(variant, seed, variant.doublings) for seed in range(self.seeds) for variant in variants]
        return [self.folders.place(trial) for trial in trials]

    def _next_tuning(self) -> list[Trial]:
        """Take each search as far as the finished runs allow, and return the runs that they then wait for."""
        waited_for = []
        for variant in self.variants:
            while variant.search and (wanted := variant.search.wanted()):
                trials = [self.folders.place(Trial(variant, tuning.SEED, doublings)) for doublings in wanted]
                if left := self._left(trials):
                    waited_for += left
                    break
                variant.search.scores |= {trial.doublings: self.outcomes[trial.folder].score for trial in trials}
        return waited_for

    def _left(self, trials: list[Trial]) -> list[Trial]:
        for trial in trials:
            if trial.folder not in self.outcomes and (outcome := stored_outcome(trial)):
                self.outcomes[trial.folder] = outcome
        return [trial for trial in trials if trial.folder not in self.outcomes]

    def _announce(self) -> None:
        searching = [variant for variant in self.variants if variant.search and variant.search.wanted()]
        trials = self._seeds([variant for variant in self.variants if not (variant.search and variant.search.wanted())])
        left = self._left(trials)
        if len(left) < len(trials):
            print(f"{len(trials) - len(left)} of {self.seeds * len(self.variants)} runs are already done.")
        seconds = [_seconds(trial.variant, validations=4) for trial in _distinct(left)]
        for variant in searching:
            tried = len(variant.search.scores) if variant.search else 0
            seconds += [_seconds(variant, validations=1)] * max(1, _USUAL_GRID - tried)
            seconds += [_seconds(variant, validations=4)] * self.seeds
        if seconds:
            count, at_once = f"{'About ' if searching else ''}{len(seconds)}", min(self.workers.count, len(seconds))
            duration = tqdm.format_interval(sum(seconds) / at_once)
            print(f"{count} runs to train, {at_once} at a time: about {duration}.", flush=True)

    def _train(self, trials: list[Trial]) -> None:
        left, started, done = _distinct(self._left(trials)), time.monotonic(), list[Trial]()

        def show(trial: Trial, outcome: Outcome) -> None:
            self.outcomes[trial.folder] = outcome
            done.append(trial)
            line = f"[{'tuning ' * trial.is_tuning}{len(done)}/{len(left)}] {trial}: "
            line += f"val_bpb {outcome.score:.4f}" if outcome.rows else "diverged"
            if not trial.is_tuning and self.workers.count <= len(done) < len(left):
                spent, total = (sum(_seconds(each.variant, validations=4) for each in part) for part in (done, left))
                line += f", about {tqdm.format_interval((time.monotonic() - started) * (total / spent - 1))} left"
            print(line, flush=True)

        self.workers.map(partial(train, self.assemble), left, show)


def choose_workers(variants: list[Variant], count: int | None, n_runs: int) -> Workers:
    """Unless a count is given: one for each GPU, one for each core if the models are small, and else one."""
    accelerators = {variant.conditions["trainer.accelerator"] for variant in variants}
    if any(variant.conditions["trainer.devices"] != 1 for variant in variants):
        if count not in (None, 1):
            raise ZooError("With trainer.devices set, each run takes those devices. Leave out that or --workers.")
        return Workers.sharing(1)
    if "cuda" in accelerators:
        return Workers.sharing(count or torch.cuda.device_count(), gpus=True)
    costs = [variant.cost for variant in variants]
    are_small = all(c.flops_per_step < _SMALL_FLOPS_PER_STEP and c.parameters < _SMALL_PARAMETERS for c in costs)
    one_per_core = min(torch.get_num_threads(), n_runs)
    return Workers.sharing(count or (one_per_core if are_small and accelerators == {"cpu"} else 1))


def _step_cost(variant: Variant, unit: str | None) -> float | None:
    cost = variant.cost
    return {"tokens": cost.tokens_per_step, "flops": cost.flops_per_step}.get(str(unit), variant.step_seconds)


def _distinct(trials: list[Trial]) -> list[Trial]:
    """Equal trials share a folder, and one of them trains it."""
    by_folder: dict[Path, Trial] = {}
    for trial in trials:
        by_folder.setdefault(trial.folder, trial)
    return list(by_folder.values())


def _seconds(variant: Variant, validations: int) -> float:
    """A guess at a run's time. Validating a token takes about a third as long as training on it."""
    steps = variant.steps + validations * variant.validation_tokens / variant.cost.tokens_per_step / 3
    return _START_SECONDS + steps * (variant.step_seconds or 0)
