"""What a comparison knows of one variant at one size."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from zoo.batch import Batch
from zoo.components.roles import Attention, description_of, matrix_pieces
from zoo.errors import ZooError
from zoo.lab.comparison.metric import validated_loss
from zoo.lab.comparison.tuning import Confirmation, RateSearch
from zoo.lab.runner import Outcome
from zoo.lab.workers import Workers
from zoo.models.cost import cache_bytes, parameter_counts, traced_flops_per_token, unstated_parts
from zoo.optim.optimizers import UNLIKE_ADAM
from zoo.registry import Description, find, is_built_in, supplied_to
from zoo.runs.contents import Contents
from zoo.runs.identity import RunIdentity, Settings, differences
from zoo.training.datamodule import TextData
from zoo.training.job import Job
from zoo.training.module import LanguageModel
from zoo.training.trainer import has_time_limit

RATES = ("model.lr", "model.muon_lr", "model.embedding_lr")
INTERVAL = "trainer.val_check_interval"
_TRACED_ROWS = 2  # DPO takes rows in pairs
_START_SECONDS = 1.0  # of a run: building, saving, plotting

Assemble = Callable[[Settings], tuple[Job, Settings]]  # from settings that override a variant's to a job and its config


class Candidate(NamedTuple):
    """A variant that is yet to be checked."""

    name: str
    label: str  # what the names of its files start with
    assemble: Assemble
    varied: dict[str, str]  # the settings by which the command sets it apart

    def __str__(self) -> str:
        return self.name


class Cost(NamedTuple):
    """Tokens are known only for a `TextData`, and FLOPs only for a `LanguageModel` on one. Else they are 0."""

    parameters: int
    active_parameters: int
    tokens_per_step: int
    flops_per_step: float = 0
    cache_bytes: tuple[int, int] | None = None  # for each token, and whatever the length
    unstated: frozenset[str] = frozenset()  # the user's parts that state no FLOPs
    has_frozen_weights: bool = False


class Variant:
    """One model of a comparison. The constructor does all that `zoo fit` does before training, checks included."""

    def __init__(self, candidate: Candidate) -> None:
        self.name, self.label, self.assemble, self.varied = candidate
        with tempfile.TemporaryDirectory() as empty:
            on_seed_1 = identity_of(*self.assemble({"seed_everything": 1, "trainer.default_root_dir": empty}))
            job, self.config = self.assemble({"seed_everything": 0, "trainer.default_root_dir": empty})
        _require_comparable(job)
        model, data, options = job.model, job.data, job.options
        self.identity = identity_of(job, self.config)  # with the weights and the data of seed 0
        self.drawn = differences(self.identity.values, on_seed_1.values)  # the keys that depend on the seed
        self.warnings, self.breaches = job.warnings, job.breaches
        self.net: Description = description_of(model.net) if isinstance(model, LanguageModel) else {"init_args": {}}
        optimizer = self.identity.values["model.optimizer"] if isinstance(model, LanguageModel) else None
        self.uses_muon_lr = optimizer is None or "muon_lr" in supplied_to(find(optimizer))
        self.unsplit = _unsplit_mixers(model) if optimizer and self.uses_muon_lr else []
        has_width_rule = optimizer is not None and not issubclass(find(optimizer), UNLIKE_ADAM)
        self.can_transfer = has_width_rule and "base_width" in options_of(self.config, "model")
        self.steps = self.given_steps = job.run.max_steps
        self.steps_per_epoch = data.steps_per_epoch if data.tokens_per_step or "max_epochs" in options else math.inf
        self.has_interval = bool(options["val_check_interval"] or options["check_val_every_n_epoch"])
        self.validation_steps = data.n_validation_windows / data.global_batch_size if isinstance(data, TextData) else 0
        self.validation_data = (
            data.scored_digest if isinstance(data, TextData) else self.identity.values.get("data (its validation set)")
        )
        self.cost = _cost_of(job)
        self.validated_loss = validated_loss(job)

        # What the comparison finds out:
        self.step_seconds: float | None = None
        self.logged: list[str] = []  # the figures of a validation
        self.bases: Settings = {}  # above a ladder's first rung: the sizes for which the rates are meant
        self.search: RateSearch | None = None  # on a ladder, that of the first rung
        self.confirmation: Confirmation | None = None  # on a ladder's last rung
        self.outcomes: list[Outcome] = []  # seed by seed
        self.scores: list[float] = []  # likewise, as `Metric.score` gives them

    def __str__(self) -> str:
        return self.name

    @property
    def doublings(self) -> int:
        """How often the config's rates are doubled in the runs that give the verdict."""
        return self.search.best if self.search else 0

    @property
    def diverged(self) -> int:
        return self.scores.count(math.inf)

    @property
    def steps_reached(self) -> int:
        """The steps of the shortest run, since early stopping may end some sooner."""
        return min((int(one.rows[-1]["step"]) for one in self.outcomes if not one.diverged), default=self.steps)

    @property
    def tokens(self) -> int:
        return self.steps_reached * self.cost.tokens_per_step

    @property
    def flops(self) -> float:
        return self.steps_reached * self.cost.flops_per_step

    @property
    def epochs(self) -> float:
        """How often a run reads the training text; 0 for other data."""
        return self.steps_reached / self.steps_per_epoch if self.tokens else 0

    @property
    def repeats_text(self) -> bool:
        return self.epochs >= 1.05

    def rates(self, doublings: int) -> dict[str, float]:
        given = {key: options_of(self.config, "model").get(key.removeprefix("model.")) for key in RATES}
        return {key: rate * 2.0**doublings for key, rate in given.items() if isinstance(rate, int | float)}

    def length(self, steps: int) -> Settings:
        """The settings for a run of so many steps. A scheduler may read max_epochs, so that is kept in step."""
        if not (epochs := self.identity.values["trainer.max_epochs"]):
            return {"trainer.max_steps": steps, "trainer.max_epochs": -1}
        epochs = epochs if steps == self.given_steps else math.ceil(steps / self.steps_per_epoch)
        return {"trainer.max_steps": steps, "trainer.max_epochs": epochs}

    def seconds(self, validations: int) -> float:
        """A guess at a run's time. Validating a batch takes about a third as long as training on it."""
        return _START_SECONDS + (self.steps + validations * self.validation_steps / 3) * (self.step_seconds or 0)


def prepare(candidates: list[Candidate]) -> list[Variant]:
    """Check each candidate in a worker of its own, so that one variant's plugin cannot affect another."""

    def show(candidate: Candidate, variant: Variant) -> None:
        tokens = f", {variant.cost.tokens_per_step:,} tokens a step" if variant.cost.tokens_per_step else ""
        size = f"{variant.cost.parameters:,} parameters{tokens}"
        print(f"Checked {variant}: {size}", *variant.warnings, sep="\n", flush=True)

    baseline, *others = variants = Workers.sharing(1).map(Variant, candidates, show)
    for variant in others:
        if variant.validation_data != baseline.validation_data:
            kind = "text" if variant.cost.tokens_per_step else "data"
            raise ZooError(f"{variant} and {baseline} have different validation {kind}, so they do not compare.")
    return variants


def options_of(config: Settings, name: str) -> Settings:
    """The options in a section of a config, whether or not it names a class."""
    section = config.get(name, {})
    return section.get("init_args", section)


def identity_of(job: Job, config: Settings) -> RunIdentity:
    """The run's identity, plus the settings that may change when a run resumes, but that can affect its score."""
    trainer, options = job.trainer, job.options
    given = {name: config["trainer"].get(name) for name in ("devices", "num_nodes", "strategy", "deterministic")}
    values = {f"trainer.{name}": value for name, value in given.items()} | {
        "trainer.devices": 1 if given["devices"] in ("auto", "1") else given["devices"],
        "trainer.precision": trainer.precision,
        "trainer.accelerator": trainer.strategy.root_device.type,
        "trainer.plugins (all of them)": config["trainer"].get("plugins"),
        "trainer.max_epochs": options.get("max_epochs"),
        "data.micro_batch_size": options_of(config, "data").get("micro_batch_size"),
        "model.compile": options_of(config, "model").get("compile"),
    }
    if stoppers := trainer.early_stopping_callbacks:
        values["trainer.callbacks (early stopping)"] = Contents().hash([stoppers, options.get("min_steps")])
    if stoppers or "trainer.callbacks" in job.run.identity.values or type(job.model) is not LanguageModel:
        # These may react to a validation, so the times of the validations matter.
        values[INTERVAL] = options["val_check_interval"]
        values["trainer.check_val_every_n_epoch"] = options["check_val_every_n_epoch"]
    return replace(job.run.identity, values=values | job.run.identity.values)


def _cost_of(job: Job) -> Cost:
    """A teacher adds its forward pass to the FLOPs, and nothing else."""
    model, seq_len, tokens_per_step = job.model, job.data.seq_len, job.data.tokens_per_step
    if not isinstance(model, LanguageModel):
        return Cost(*parameter_counts(model), tokens_per_step)
    teachers = torch.nn.ModuleList(model.objective.teachers().values())
    (total, active), (teachers_total, teachers_active) = parameter_counts(model), parameter_counts(teachers)
    cost = Cost(total - teachers_total, active - teachers_active, tokens_per_step)
    if not tokens_per_step:
        return cost
    batch = Batch(*torch.zeros(2, _TRACED_ROWS, seq_len, dtype=torch.int64))
    flops = traced_flops_per_token(model, seq_len, lambda: model.objective(model.net, batch), _TRACED_ROWS, teachers)
    return cost._replace(
        flops_per_step=flops * tokens_per_step,
        cache_bytes=cache_bytes(model.net.eval()),
        unstated=frozenset(unstated_parts(model, seq_len)),
        has_frozen_weights=not all(one.requires_grad for one in set(model.parameters()) - set(teachers.parameters())),
    )


def _unsplit_mixers(model: torch.nn.Module) -> list[str]:
    """The user's mixers that do not tell Muon where their heads are."""
    mixers = [part for part in model.modules() if isinstance(part, Attention)]
    silent = [part for part in mixers if type(part).matrix_pieces is Attention.matrix_pieces]
    return [type(part).__name__ for part in silent if not (is_built_in(type(part)) or matrix_pieces(part))]


def _require_comparable(job: Job) -> None:
    if job.trainer.limit_val_batches != 1.0 or type(job.trainer.limit_val_batches) is int:
        raise ZooError("Scores must cover the whole validation split. Leave trainer.limit_val_batches out.")
    if has_time_limit(job.trainer):
        raise ZooError(
            "trainer.max_time would score runs before their rates have decayed. Leave it out: "
            "--equal seconds gives each variant the baseline's time, with a whole schedule."
        )
    if isinstance(job.data, TextData) and job.data.warning:
        raise ZooError(job.data.warning)
