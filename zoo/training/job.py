"""A run from start to end: check it, find its folder, resume where it stopped, train."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import nn

from zoo.checks import RunConditions, require_trainable
from zoo.checks import objective as objective_check
from zoo.checks.runner import own_parts
from zoo.components.roles import Decoder, step_listeners
from zoo.deferred import defer_weights, has_deferred_weights, materialise
from zoo.errors import DamagedCheckpoint, Diverged, ZooError, on_all_ranks, printable, require_positive
from zoo.files import write_text
from zoo.hardware import cpu_name, require_triton
from zoo.hashing import fingerprint, mix
from zoo.io import checkpoint
from zoo.io.lora_base import keep_base
from zoo.models.build import require_matches_description, shallow_twin
from zoo.registry import is_built_in
from zoo.runs.identity import RULES, RunIdentity, Settings
from zoo.runs.layers import LayerHistory
from zoo.runs.metrics import History
from zoo.runs.planning import Planner
from zoo.training import internals
from zoo.training.callbacks.checkpointer import Checkpointer, Saving
from zoo.training.callbacks.display import Display, describe_devices, headline, outcome
from zoo.training.callbacks.divergence import FindDivergence
from zoo.training.callbacks.forking import ApplyChanges, require_forkable
from zoo.training.callbacks.layers import LayerMonitor
from zoo.training.callbacks.loggers import ContinueLogs
from zoo.training.callbacks.recipe import recipe_callbacks
from zoo.training.callbacks.recorder import Recorder
from zoo.training.callbacks.rescue import SuggestFork
from zoo.training.callbacks.seeder import Seeder
from zoo.training.callbacks.signals import StopOnSignal
from zoo.training.callbacks.steps import StepEnd, StepStart, ValidationSchedule, has_stopped_early
from zoo.training.callbacks.terms import CollectTerms
from zoo.training.cluster import Ranks, before_fork, has_other_ranks
from zoo.training.identify import identify, identify_data, model_config
from zoo.training.loaders import Loaders, LoaderSource
from zoo.training.mesh import Mesh, mesh_of
from zoo.training.messages import quiet, short_errors
from zoo.training.module import LanguageModel
from zoo.training.sharding import require_fits_mesh
from zoo.training.source import BatchSource
from zoo.training.strategies import FSDP2Strategy, OrderedReduction
from zoo.training.trainer import STORED_OPTIONS, as_list, in_steps, make_trainer
from zoo.users_code import code_files
from zoo.values import coerce_arguments, dump_yaml

# `fit` trains a model in place, so its starting weights are gone when it is passed again. For each such model, this
# holds a hash of its identity after training, the identity of the run that trained it, and that run's folder.
_trained = WeakKeyDictionary[nn.Module, tuple[str, RunIdentity, Path]]()


def fit(model: LightningModule, data: Any = None, val_dataloaders: Any = None, **options: Any) -> Path:
    """Train, or resume, as `zoo fit` does, and return the run folder.

    Example:
        data = TextData("corpus.txt")
        folder = fit(LanguageModel(zoo.GPT(data.tokenizer.vocab_size)), data, max_steps=500)

    Args:
        model: Any LightningModule, which is trained in place. A run that is already finished leaves it as it is.
        data: A `TextData`, any other LightningDataModule, or a DataLoader. None takes the model's own loaders.
        val_dataloaders: What to validate on, if `data` is a DataLoader.
        options: `seed` (of batches and dropout), `ckpt_path`, `save_every_steps`, `save_every_minutes`,
            `keep_every_steps`, `allow_breach`, and any option of `lightning.Trainer`.
    """
    if data is not None and not isinstance(data, LightningDataModule):
        data = Loaders(data, val_dataloaders)
    elif val_dataloaders is not None:
        raise ZooError("val_dataloaders goes with a DataLoader. A DataModule has its own.")
    job = Job(model, data, **coerce_arguments(Job.__init__, coerce_arguments(Trainer.__init__, options)))
    try:
        job.train()
    finally:
        job.remember_model()
    return job.run.folder


class Job:
    """A run that is ready to train. Making one refuses whatever cannot work, and writes nothing.

    Beside the options of `fit`, it takes what the command line knows: `name` and `home` for the `Planner`, the
    `arguments` of a user's model and data, and `compared`, under which a weight that gets no gradient is an error.
    """

    def __init__(
        self,
        model: LightningModule,
        data: LightningDataModule | None,
        *,
        seed: int = 0,
        ckpt_path: str | None = None,
        save_every_steps: int | None = None,
        save_every_minutes: float = 10.0,
        keep_every_steps: int | None = None,
        allow_breach: Sequence[str] = (),
        name: str = "run",
        home: str | None = None,
        arguments: Settings | None = None,
        compared: bool = False,
        **trainer: Any,
    ) -> None:
        require_positive(
            save_every_steps=save_every_steps, save_every_minutes=save_every_minutes, keep_every_steps=keep_every_steps
        )
        self.model, self.seed, self.arguments = model, seed, arguments or {}
        with quiet():
            self.data = _source(model, data, seed, trainer.get("accumulate_grad_batches"))
        self.options = options = in_steps(trainer, self.data)
        options["callbacks"] = [*as_list(options.get("callbacks")), *as_list(model.configure_callbacks())]
        saves = options.get("enable_checkpointing", True)
        self.saving = Saving(saves, save_every_steps, save_every_minutes, keep_every_steps)
        if saves and isinstance(model, LanguageModel):
            require_matches_description(model.net)
        self.config = self._config(trainer | options)

        self.scratch = tempfile.TemporaryDirectory() if trainer.get("fast_dev_run") else None
        folder = self.scratch.name if self.scratch else options.get("default_root_dir")
        self.data_identity, data_code = identify_data(self.data, seed, self.arguments.get("data", {}))
        identity, code = identify(model, options, self.data_identity, self.arguments.get("model", {}))
        self.code = code | data_code
        afterwards, original, place = _trained.get(self.net, ("", identity, Path()))
        if afterwards == fingerprint(identity.values) and place.exists() and Path(folder or place).resolve() == place:
            identity = original
        self.planner = Planner(identity, options["max_steps"], name, folder, ckpt_path, home)
        self.run = self.planner.plan()
        require_forkable(model, self.run.changes)
        if self.run.template_date and isinstance(self.data, BatchSource) and self.run.template_date != self.data.date:
            self.data.use_date(self.run.template_date)

        with quiet():
            self.trainer = make_trainer(options | {"default_root_dir": self.run.folder})
        if self.trainer.precision == "16-true":
            raise ZooError("trainer.precision 16-true cannot hold the optimizer's state. Use 16-mixed or bf16-mixed.")
        self.mesh, self.ranks = mesh_of(self.trainer), Ranks()
        self.micro_batch_size, self.trainer.accumulate_grad_batches = divide_batch(model, self.data, self.mesh)
        if not isinstance(self.trainer.strategy, FSDP2Strategy):
            materialise(model)
        self._intact: tuple[Path | None, int] = (None, 0)  # the checkpoint that has been verified, and its step
        if self.mesh.size == 1 or (self.finished and not has_other_ranks(self.trainer)):
            self._verify_checkpoint()
        if isinstance(model, LanguageModel) and model.hparams["compile"]:
            require_triton(self.trainer.strategy.root_device)
        self.warnings, self.breaches = before_fork(self.trainer, lambda: self._check(list(allow_breach), compared))
        self.was_finished = self.finished

    @property
    def net(self) -> nn.Module:
        return self.model.net if isinstance(self.model, LanguageModel) else self.model

    @property
    def step(self) -> int:
        return self.run.step

    @property
    def history(self) -> History:
        return self.run.history

    @property
    def finished(self) -> bool:
        return self.step >= self.run.max_steps or has_stopped_early(self.trainer, self.run.callback_states, self.step)

    def _config(self, trainer: Settings) -> Settings:
        """The settings that repeat the run, in plain values only, since they go into checkpoints."""
        data = self.data
        return {
            "seed_everything": self.seed,
            "model": model_config(self.model, self.arguments.get("model", {})),
            "data": data.options() if isinstance(data, BatchSource) else data.config(self.arguments.get("data", {})),
            "trainer": {key: trainer[key] for key in STORED_OPTIONS if isinstance(trainer.get(key), int | float | str)},
        }

    def _verify_checkpoint(self) -> None:
        """Go back to an older checkpoint while one has damaged tensors. The ranks share the reading."""
        with on_all_ranks():
            while True:
                path, step, is_damaged = self.run.checkpoint, self.run.step, False
                if not self.ranks.agree_on(step):
                    raise ZooError(
                        f"The ranks found different checkpoints in {self.run.folder}. All nodes must share it."
                    )
                try:
                    if path and self._intact != (path, step):
                        checkpoint.verify(path, self.ranks.share)
                except DamagedCheckpoint:
                    is_damaged = True
                if not (self.ranks.all_reduce_max(is_damaged) and path):
                    self._intact = path, step
                    return
                self.planner.damaged.add(path.resolve())
                self.run = self.planner.plan(self.run.folder)

    def _check(self, allowed: list[str], compared: bool) -> tuple[list[str], list[str]]:
        """Refuse a model with a silent fault. Returns warnings, and the allowed checks that it fails."""
        if not isinstance(model := self.model, LanguageModel):
            return [], []
        net, trainer = model.net, self.trainer
        if has_deferred_weights(net):  # the checks copy a model, and call it many times
            with nullcontext() if own_parts(net) else defer_weights():
                net = shallow_twin(net)
        for module in dict.fromkeys(step_listeners(model) + step_listeners(net)):  # it may set what its forward reads
            module.begin_step(min(self.step, self.run.max_steps - 1), self.run.max_steps)
        conditions = RunConditions(
            seq_len=self.data.seq_len or net.context_length,
            mask_documents=getattr(self.data, "has_documents", False),
            precision=trainer.precision,
            micro_batch_size=self.micro_batch_size,
            micro_batches=trainer.accumulate_grad_batches,
            ranks=trainer.world_size,
            activation_checkpointing=getattr(net, "activation_checkpointing", False),
            compared=compared,
        )
        of_the_net = [name for name in allowed if name != objective_check.NAME]
        warnings, breaches = require_trainable(net, conditions, of_the_net)
        if objective_check.NAME in allowed:
            return warnings, [*breaches, objective_check.NAME]
        if not is_built_in(type(model.objective)):
            objective_check.require_sums(model.objective, net, conditions.seq_len, conditions.mask_documents)
        return warnings, breaches

    def train(self, config: Settings | None = None) -> None:
        """Train to the end, or to a stop. config.yaml gets `config`, or else what is known of the run in Python."""
        is_first_rank = self.trainer.is_global_zero
        with ExitStack() as stack:
            if is_first_rank and not self.finished:
                self.run = stack.enter_context(self.planner.claim(self.run))
            if not self.finished or has_other_ranks(self.trainer):
                self._meet_other_ranks()
                self._verify_checkpoint()
            run, self.was_finished = self.run, self.finished
            self._find_position()
            if is_first_rank:
                print(headline(self.net, self.data, self.trainer), *self._notes(), sep="\n", flush=True)
            if not self.finished:
                run.breaches, run.template_date = self.breaches, self.data.date
                run.rules = list(dict.fromkeys([*run.rules, RULES]))
                if is_first_rank:
                    self._write_folder(config or self.config)
                try:
                    self._fit(is_command=config is not None)
                except Diverged:
                    if is_first_rank:
                        run.draw()
                    raise
            if is_first_rank:
                if run.folder.exists() and not (run.folder / "loss.png").exists():
                    run.draw()
                print(f"\n{outcome(run, self.was_finished)}", flush=True)

    def _meet_other_ranks(self) -> None:
        """All take the first one's folder. In a script without a seed, each would name another after its weights."""
        with quiet():
            self.ranks.start(self.trainer)
        if (folder := self.ranks.all_gather(self.run.folder)[0]) != self.run.folder:
            self.run = self.planner.plan(folder)

    def _find_position(self) -> None:
        """A fork keeps its parent's place in the data, unless the order of the data is another."""
        run = self.run
        run.position = run.position or {"seed": self.seed, "epoch": 0, "examples": 0, "tokens": 0}
        if any(key == "seed_everything" or self.data.is_reordered_by(key) for key in run.changes):
            run.position |= {"seed": mix(self.seed, run.step) % 2**32, "examples": 0}
            run.notes.append("The data or its order differs from the parent's, so it is shuffled anew.")
        self.data.start_at(run.step, run.position)

    def _notes(self) -> list[str]:
        run, model = self.run, self.model
        notes = self.data.notes() + self.data.plan(run.max_steps)
        if isinstance(model, LanguageModel) and model.lora:
            tokens = self.data.template_tokens() if isinstance(self.data, BatchSource) else []
            notes.append(model.lora.summary([] if run.checkpoint else tokens))  # a checkpoint has its own rows
        notes += [*map(printable, run.notes), *self.warnings]
        if run.checkpoint and not self.finished:
            if not (run.is_branching and run.parent_step == run.step):
                notes.append(printable(f"Resuming at step {run.step} of {run.max_steps}, from {run.checkpoint}."))
            hooks = [type(one).on_train_epoch_start for one in self.options["callbacks"]]
            has_hooks = internals.overrides(model, "on_train_epoch_start", "on_train_epoch_end")
            has_hooks |= "trainer.callbacks" in run.identity.values and set(hooks) != {Callback.on_train_epoch_start}
            if isinstance(self.data, LoaderSource) and self.data.batch and has_hooks:
                notes.append("on_train_epoch_start runs again, and this epoch's means cover only the rest of it.")
        return notes

    def _write_folder(self, config: Settings) -> None:
        run, hardware = self.run, f"{describe_devices(self.trainer)}; {cpu_name()}"
        if isinstance(self.model, LanguageModel):
            base = keep_base(self.model.net, run.folder) or self.model.teachers.keep_reference(run.folder)
            if config["model"].get("pretrained") and (source := self.model.net.source):
                config["model"]["pretrained"] = str(base.absolute()) if base else source.location
            if pinned := self.model.objective.pinned_sources():
                config["model"]["objective"]["init_args"] |= pinned
        run.record_start(hardware, code_files(self.code))
        write_text(run.folder / "config.yaml", dump_yaml(config))
        for name in ("loss.png", "layers.png"):
            (run.folder / name).unlink(missing_ok=True)

    def _fit(self, is_command: bool) -> None:
        run, trainer, model = self.run, self.trainer, self.model
        display, stopper = self._add_callbacks(is_command)
        internals.skip_to_step(trainer, run.step)
        if run.checkpoint:
            trainer.num_sanity_val_steps = 0
        if isinstance(self.data, LoaderSource) and (epochs := self.options.get("max_epochs")):  # schedulers read it
            trainer.fit_loop.max_epochs = max(epochs, self.data.epochs_for(run.max_steps - run.step))
        methods: dict[str, Any] = {"configure_callbacks": lambda: []}  # its callbacks are already in place
        methods |= internals.unused_hooks(model)
        with ExitStack() as stack:
            for context in (quiet(), short_errors(), stopper.watching(), internals.patched(model, methods)):
                stack.enter_context(context)
            stack.callback(display.close)
            data = stack.enter_context(self.data.attached(trainer))
            trainer.fit(model, datamodule=data, ckpt_path=run.checkpoint)
        if not self.recorder.clock:  # in a notebook, forked ranks have done the training
            run.history, run.layers = History.read(run.folder), LayerHistory.read(run.folder)
            run.step = int(run.history.rows[-1]["step"]) if run.history.rows else run.step
        run.callback_states = {one.state_key: one.state_dict() for one in trainer.early_stopping_callbacks}

    def _add_callbacks(self, is_command: bool) -> tuple[Display, StopOnSignal]:
        run, trainer, data, options = self.run, self.trainer, self.data, self.options
        ranks, seeder, changes = self.ranks, Seeder(self.seed), ApplyChanges(run.changes)
        seconds = internals.validation_seconds(trainer)
        steps, epochs = None if seconds else options["val_check_interval"], options["check_val_every_n_epoch"]
        step_end = StepEnd(ValidationSchedule(steps, epochs, seconds), ranks)
        trainer.val_check_interval = 1.0  # the schedule takes its place
        self.recorder = recorder = Recorder(run, step_end, ranks, data.seq_len, data.tokens_per_step)
        checkpointer = Checkpointer(run, self.config, self.saving, data, recorder, ranks)
        display, stopper = Display(recorder), StopOnSignal(ranks, checkpointer)
        is_shown = options.get("enable_progress_bar", True) and not trainer.progress_bar_callback
        listeners: list[Any] = [recorder, *([display] if is_shown else []), checkpointer, stopper]

        files: Any = trainer.strategy.checkpoint_io
        files.resumed = (lambda: self._resumed(changes)) if run.checkpoint else None
        theirs: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        present = {type(callback) for callback in theirs}
        first: list[Callback] = [StepStart(listeners), seeder, *([changes] if run.changes else [])]
        first += [callback for callback in recipe_callbacks(self.model) if type(callback) not in present]
        last = [ranks, *([OrderedReduction()] if trainer.world_size > 2 else []), step_end]
        if self.model.automatic_optimization and not isinstance(self.model, LanguageModel):
            last.append(CollectTerms(step_end))
        last += [LayerMonitor(run, self.net, step_end), *listeners]
        last += [FindDivergence(self.net, recorder, seeder, ranks), SuggestFork(run, self.config, is_command)]
        logging = [ContinueLogs(run, self.config, trainer.loggers)] if trainer.loggers else []
        theirs[:] = [*first, *theirs, *logging, *last]
        return display, stopper

    def _resumed(self, changes: ApplyChanges) -> Settings:
        """The checkpoint that training starts from, fitted to this run."""
        assert self.run.checkpoint
        saved = self.planner.take_checkpoint(self.run.checkpoint)
        saved.pop("loops", None)
        saved["callbacks"] = self.run.callback_states
        if self.run.changes:
            changes.edit(saved, self.model)
        return saved

    def remember_model(self) -> None:
        """Note which run has made the model what it now is. Sharded weights cannot be hashed by one rank."""
        if not self.was_finished and not isinstance(self.trainer.strategy, FSDP2Strategy):
            identity, _ = identify(self.model, self.options, self.data_identity, {})
            _trained[self.net] = (fingerprint(identity.values), self.planner.identity, self.run.folder.resolve())


def divide_batch(model: LightningModule, data: BatchSource | LoaderSource, mesh: Mesh) -> tuple[int, int]:
    """The size of a micro-batch, and how many each rank takes per step. It refuses a mesh that does not suit."""
    require_fits_mesh(model, mesh)
    if data.seq_len % (slices := mesh.context_parallel):
        raise ZooError(f"trainer.strategy.context_parallel ({slices}) must divide data.seq_len ({data.seq_len}).")
    return data.divide(mesh)


def _source(model: LightningModule, data: Any, seed: int, accumulation: int | None) -> BatchSource | LoaderSource:
    if not isinstance(model, LightningModule):
        raise ZooError(f"fit takes a LightningModule, such as LanguageModel(net), not a {type(model).__name__}.")
    if isinstance(model, LanguageModel) and not isinstance(model.net, Decoder):
        advice = "To compile it, pass the net itself and compile=True." if hasattr(model.net, "_orig_mod") else ""
        raise ZooError(f"fit takes a zoo.Decoder, not a {type(model.net).__name__}. {advice}".strip())
    if not isinstance(data, BatchSource):
        require_positive(accumulate_grad_batches=accumulation)
        return LoaderSource(model if data is None else data, seed, accumulation or 1)
    if accumulation not in (None, 1):
        raise ZooError("trainer.accumulate_grad_batches is not used. Set data.global_batch_size and micro_batch_size.")
    data.seed = seed
    if isinstance(model, LanguageModel):
        data.fit_to(model.net)
    elif not data.seq_len:
        raise ZooError(f"Set data.seq_len: {type(model).__name__} has no context_length to take it from.")
    data.require_suits(model.objective if isinstance(model, LanguageModel) else None)
    return data
