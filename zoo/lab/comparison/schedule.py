"""The course of a comparison: time the variants, set their budgets, tune their rates, train every seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from zoo.errors import ZooError
from zoo.lab.comparison import tuning
from zoo.lab.comparison.ladder import bases_of
from zoo.lab.comparison.metric import Metric
from zoo.lab.comparison.runs import RunFolders
from zoo.lab.comparison.timing import time_steps
from zoo.lab.comparison.variant import Variant, options_of
from zoo.lab.runner import Outcome, Trial, run_trials, untrained
from zoo.lab.workers import Workers
from zoo.runs.metrics import VALIDATION, History

_SMALL_FLOPS_PER_STEP, _SMALL_PARAMETERS = 2e11, 5e7  # beyond these, one run makes good use of many cores
_BUDGET_ROUNDS = 5  # of timing, when the runs' lengths depend on it
_BUDGET_TOLERANCE = 0.05
_USUAL_GRID = 5  # points that a search takes


@dataclass
class Comparison:
    rungs: list[list[Variant]]  # for each size, the variants; the first is the baseline
    out: Path
    seeds: int
    tune: bool
    equal: str | None  # tokens, flops or seconds
    named_metric: Metric | None
    n_workers: int | None

    def __post_init__(self) -> None:
        self.variants = [variant for rung in self.rungs for variant in rung]
        self.workers = choose_workers(self.variants, self.n_workers, n_runs=self.seeds * len(self.variants))
        self.ladders = [list(sizes) for sizes in zip(*self.rungs, strict=True)]  # each variant, rung by rung
        for sizes in self.ladders if self.tune else ():
            search = tuning.RateSearch()
            for variant in sizes:
                variant.search = search
        for variant in self.variants:
            if self.tune and "model.lr" not in variant.rates(0):
                raise ZooError(f"{variant}: --tune scales model.lr, and this model has no such option.")
            if self.equal in ("tokens", "flops") and not self._step_cost(variant):
                needed = "a TextData" if self.equal == "tokens" else "a LanguageModel on a TextData"
                raise ZooError(f"{variant}: --equal {self.equal} needs {needed}. --equal seconds suits any model.")

    def run(self) -> None:
        """Fill in every variant's outcomes and scores, training only what the folder lacks."""
        self.folders = RunFolders(self.out / "runs")
        if outdated := self.folders.outdated:
            print(f"Runs that another release of zoo trained, such as {outdated[0]}, are kept but not used.")
        for rung in self.rungs:
            time_steps(rung, self.workers, _BUDGET_ROUNDS if self.equal == "seconds" else 1, self.out / "timings.json")
        self.metric = self._choose_metric()
        self._set_budgets()
        for first, *larger in self.ladders:
            for variant in larger:
                variant.bases = bases_of(first)
        for warning in self.warnings():
            print(warning)

        trials = self._next_tuning()
        self._announce()
        while trials:
            self._run(trials)
            trials = self._next_tuning()
        self._run([self.folders.trial(one, seed, one.doublings) for seed in range(self.seeds) for one in self.variants])
        for variant in self.variants:
            variant.outcomes = self._run(self.seed_trials(variant))
            variant.scores = [self.metric.score(variant, outcome) for outcome in variant.outcomes]

    def seed_trials(self, variant: Variant) -> list[Trial]:
        return [self.folders.trial(variant, seed, variant.doublings) for seed in range(self.seeds)]

    def is_judged(self, variant: Variant, baseline: Variant) -> bool:
        return self.named_metric is not None or self._means_the_same(variant, baseline)

    def warnings(self) -> Iterator[str]:
        """What makes the comparison unfair or misleading. It is said before training, and again in the report."""
        hungriest = max(self.variants, key=lambda variant: variant.epochs)
        if len(self.rungs) > 1 and hungriest.repeats_text:
            number = next(n for n, rung in enumerate(self.rungs, start=1) if any(one.repeats_text for one in rung))
            yield (
                f"The corpus is too small for this ladder. From rung {number} on, runs repeat the training text, up to "
                f"{hungriest.epochs:.1f} times, so their scores also reflect overfitting. "
                f"The ladder needs {hungriest.tokens:,} tokens."
            )
        for first in self.rungs[0]:
            warmup = options_of(first.config, "model").get("warmup_steps", 0)
            if self.tune and len(self.rungs) > 1 and warmup > first.steps / 2:
                yield (
                    f"The warm-up of {warmup} steps fills over half of the first rung of {first}, so the rates tuned "
                    "there may be too high for the longer runs. Lower model.warmup_steps."
                )
            if first.unsplit and len(self.ladders) > 1:
                yield (
                    f"{first.unsplit[0]} has no method matrix_pieces, so Muon takes its matrices whole. It splits "
                    "those of a built-in attention by head, and that alone can decide a verdict."
                )
        for baseline, *others in self.rungs:
            for variant in others:
                if not self._means_the_same(variant, baseline):
                    cause = f"{variant} and {baseline} validate different losses, or on different tokens, so"
                    if self.named_metric:
                        yield f"{cause} the verdict on {self.metric.name} may mean nothing."
                    else:
                        yield f"{cause} {self.metric.name} gives no verdict. Name a --metric that both log alike."
                own, base = (side.steps * self._step_cost(side) for side in (variant, baseline))
                if own and base and abs(own / base - 1) > _BUDGET_TOLERANCE:
                    yield (
                        f"The costs are not equal: in whole steps, {variant} costs {own / base:.2f} times "
                        "the baseline. Raise trainer.max_steps."
                    )

    def _means_the_same(self, variant: Variant, baseline: Variant) -> bool:
        """Whether the metric means the same for both. Only bits per byte do so under different tokenizers."""
        if self.metric.name not in VALIDATION:
            return True
        tokenizers = {side.identity.values.get("data.tokenizer") for side in (variant, baseline)}
        is_same_unit = self.metric.name == "val_bpb" or len(tokenizers) == 1
        return is_same_unit and variant.validated_loss == baseline.validated_loss

    def _choose_metric(self) -> Metric:
        timed = [variant for variant in self.variants if variant.logged]  # the others diverged
        metric = self.named_metric or Metric("val_bpb" if all("val_bpb" in one.logged for one in timed) else "val_loss")
        for variant in timed:
            if not variant.config["trainer"]["callbacks"]:  # one might log it, but the timing runs without them
                metric.require_among(variant.logged, variant)
        return metric

    def _step_cost(self, variant: Variant) -> float:
        """A step's cost in the unit of `--equal`. It is 0 without that flag, or if the cost is unknown."""
        cost = variant.cost
        costs = {"tokens": cost.tokens_per_step, "flops": cost.flops_per_step, "seconds": variant.step_seconds}
        return costs.get(str(self.equal)) or 0

    def _set_budgets(self) -> None:
        """Only the number of steps changes, so each run still has a whole schedule."""
        for baseline, *others in self.rungs:
            for variant in others if self.equal else ():
                own, base = self._step_cost(variant), self._step_cost(baseline)
                variant.steps = max(1, round(baseline.steps * base / own)) if own and base else baseline.steps

    def _next_tuning(self) -> list[Trial]:
        """Take each search as far as the finished runs allow, and return the runs that they then wait for."""
        waited_for = []
        for first, *larger in self.ladders if self.tune else ():
            left = self._advance(first, first.search)
            if larger and not left:
                last = larger[-1]
                last.confirmation = last.confirmation or tuning.Confirmation(given=first.doublings)
                left = self._advance(last, last.confirmation)
            waited_for += left
        return waited_for

    def _advance(self, variant: Variant, search: tuning.RateSearch | None) -> list[Trial]:
        while search and (wanted := search.wanted()):
            trials = [self.folders.trial(variant, tuning.SEED, doublings) for doublings in wanted]
            if left := untrained(trials):
                return left
            scores = [self.metric.score(variant, outcome) for outcome in self._run(trials)]
            search.scores |= dict(zip(wanted, scores, strict=True))
        return []

    def searches(self) -> list[tuple[Variant, tuning.RateSearch]]:
        """Each search for rates, with the variant that it trains. Only the first and the last rung have any."""
        first = [(variant, variant.search) for variant in self.rungs[0] if variant.search]
        return first + [(variant, variant.confirmation) for variant in self.rungs[-1] if variant.confirmation]

    def _announce(self) -> None:
        trials, guesses = list[Trial](), list[float]()
        for variant, search in self.searches():
            if wanted := search.wanted():
                n_runs = len(wanted) if search is variant.confirmation else max(1, _USUAL_GRID - len(search.scores))
                guesses += [variant.seconds(validations=1)] * n_runs
        for variant in self.variants:
            if variant.search and variant.search.wanted():
                n_confirming = 3 if variant in self.rungs[-1] and len(self.rungs) > 1 else 0
                guesses += [variant.seconds(validations=1)] * n_confirming
                guesses += [variant.seconds(validations=4)] * self.seeds
            else:
                trials += self.seed_trials(variant)
        if n_done := sum(trial.stored_outcome() is not None for trial in trials):
            print(f"{n_done} of {self.seeds * len(self.variants)} runs are already done.")
        if seconds := [trial.seconds for trial in untrained(trials)] + guesses:
            count, at_once = f"{'About ' if guesses else ''}{len(seconds)}", min(self.workers.count, len(seconds))
            duration = tqdm.format_interval(sum(seconds) / at_once)
            print(f"{count} runs to train, {at_once} at a time: about {duration}.", flush=True)

    def _run(self, trials: list[Trial]) -> list[Outcome]:
        def describe(trial: Trial, outcome: Outcome) -> str:
            return f"{self.metric.name} {self.metric.sign * self.metric.score(trial, outcome):.4f}"

        outcomes = run_trials(trials, self.workers, describe)
        for trial, outcome in zip(trials, outcomes, strict=True):
            history, file = History(outcome.rows), trial.file.with_name("metrics.csv")
            if not file.is_file() or file.read_bytes() != history.text.encode():  # deleted or damaged after the run
                history.write(file)
        return outcomes


def choose_workers(variants: list[Variant], count: int | None, n_runs: int) -> Workers:
    """Unless a count is given: one for each GPU, one for each core if the models are small, and else one."""
    accelerators = {variant.identity.values["trainer.accelerator"] for variant in variants}
    if any(variant.identity.values["trainer.devices"] != 1 for variant in variants):
        if count not in (None, 1):
            raise ZooError("With trainer.devices set, each run takes those devices. Leave out that or --workers.")
        return Workers.sharing(1)
    if "cuda" in accelerators:
        return Workers.sharing(count or torch.cuda.device_count(), gpus=True)
    costs = [variant.cost for variant in variants]
    are_small = all(c.flops_per_step < _SMALL_FLOPS_PER_STEP and c.parameters < _SMALL_PARAMETERS for c in costs)
    one_per_core = min(torch.get_num_threads(), n_runs)
    return Workers.sharing(count or (one_per_core if are_small and accelerators == {"cpu"} else 1))
