"""The LightningModule: a decoder, an objective, an optimizer and a schedule."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from lightning import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from zoo.batch import Batch
from zoo.components.head import Head
from zoo.components.roles import Block, Decoder, matrix_pieces, parameter_kinds
from zoo.components.terms import collect
from zoo.data.tokenizers import Tokenizer, first_token
from zoo.errors import ZooError, require_positive, require_share, require_within, suggest
from zoo.io import checkpoint
from zoo.io.loading import load, load_base
from zoo.io.lora_base import find_base
from zoo.io.migrations import upgrade_checkpoint
from zoo.kernels.tracing import keep_graphs_whole_under_ddp, recompute_with_the_same_graphs
from zoo.models.build import build, build_with_weights
from zoo.models.lora import LoRA, require_no_adapters
from zoo.models.width import option_of, width_scales
from zoo.objectives import Objective, cross_entropy
from zoo.objectives.reference import Reference
from zoo.optim.groups import classify, matching, parameter_groups, scales
from zoo.optim.optimizers import make_optimizer
from zoo.optim.schedules import Schedule, set_rates, transfer_factor
from zoo.optim.shards import clip_gradients, gradient_norms, joint_norm
from zoo.registry import describe, factory_of, instantiate, names
from zoo.training import internals
from zoo.training.callbacks.recipe import recipe_callbacks
from zoo.training.lora_tuning import LoRATuning
from zoo.training.losses import LossAccumulator, as_batch
from zoo.training.mesh import mesh_of
from zoo.training.source import BatchSource
from zoo.training.spikes import Spikes
from zoo.training.strategies import FSDP2Strategy
from zoo.training.teachers import Teachers
from zoo.training.validation import ValidationMetrics
from zoo.values import coerce_arguments, plain

SLOTS = ("optimizer", "schedule", "objective")

# A name, a description, a class or a functools.partial of one. A stock LightningCLI is shown only the first two: it
# would otherwise import a description's class and ask for the arguments that the LanguageModel supplies.
if TYPE_CHECKING:
    Choice = str | dict[str, Any] | Callable[..., Any]
else:
    Choice = str | dict[str, Any]


class LanguageModel(internals.QuickModule):
    """Trains a decoder, on a `TextData` or on any loader of (tokens, targets).

    Args:
        net: The model.
        optimizer: muon (Muon on the blocks' matrices, AdamW on the rest), adamw, or any that `zoo list` shows.
        lr: The peak rate; under muon, AdamW's.
        muon_lr: Muon's peak rate.
        embedding_lr: The peak rate for embeddings that are not also the head; lr by default.
        weight_decay: The decay of matrices; under muon and adamw, decoupled and in proportion to their rate.
        base_width: The d_model at which the rates and the decay were tuned. They are scaled to the model's own.
        base_batch_tokens: The tokens of a step with which the rates were tuned. They are scaled likewise.
        base_run_tokens: The tokens of the whole run with which they were tuned.
        betas: AdamW's two decay rates, under muon and adamw.
        momentum: Muon's momentum.
        warmup_steps: Steps over which the rates rise from zero.
        decay_share: The last share of the run, over which the rates fall linearly.
        final_lr_share: The share of the peak to which they fall.
        skip_spikes: Skip a step whose gradient's norm is over this many times the recent median.
        compile: true compiles each block and the head; model compiles the whole model and Muon.
        bf16_stream: Whether mixed precision also lowers the residual stream.
        schedule: How the rates change over the run.
        objective: What the model is trained to do.
        lr_scales: Factors on the rate, by patterns of parameter names: {"blocks.0.*": 0.5}.
        decay_scales: Factors on the weight decay, likewise.
        frozen: Patterns of the parameters that are not trained.
        lora: Trains low-rank adapters alone: .rank, .scale, .dropout, .targets and .base_dtype.
    """

    def __init__(
        self,
        net: Decoder,
        *,
        optimizer: Choice = "muon",
        lr: float = 0.003,
        muon_lr: float = 0.02,
        embedding_lr: float | None = None,
        weight_decay: float = 0.0,
        base_width: int | None = None,
        base_batch_tokens: int | None = None,
        base_run_tokens: int | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
        warmup_steps: int = 10,
        decay_share: float = 0.6,
        final_lr_share: float = 0.0,
        skip_spikes: float | None = None,
        compile: bool | Literal["model"] = False,
        bf16_stream: bool = False,
        schedule: Choice = "WarmupStableDecay",
        objective: Choice = "NextToken",
        lr_scales: dict[str, float] | None = None,
        decay_scales: dict[str, float] | None = None,
        frozen: list[str] | None = None,
        lora: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="net")
        self._make_hparams_plain(optimizer=optimizer, schedule=schedule, objective=objective)
        require_no_adapters(net)
        if base_width and not isinstance(option_of(net, "d_model"), int):
            raise ZooError(f"base_width needs a model with the option d_model, which {type(net).__name__} lacks.")
        self.net = net.train()
        self.lora = None if lora is None else LoRATuning(self, net, LoRA.of(self.hparams["lora"]))
        head = getattr(net, "head", None)
        sizes = getattr(head, "in_features", 0), getattr(head, "out_features", 0)
        self.objective = instantiate(Objective, objective, *sizes)
        if isinstance(described := self.hparams["objective"], dict):
            described["init_args"] |= self.objective.pinned_sources()
        if self.objective.uses_reference:
            self.objective.reference = Reference(net)
        self.schedule = instantiate(Schedule, schedule, **{name: self.hparams[name] for name in Schedule.supplied})
        self.teachers = Teachers(self.objective)
        self.validation_metrics = ValidationMetrics()
        self.tokenizer: Tokenizer | None = None  # known if the data is a source of ours
        self.losses: LossAccumulator | None = None  # of the optimizer step under way, or else of the latest
        self.grad_norm: Tensor | None = None  # of the latest step, before clipping
        self.grad_norms: dict[Tensor, Tensor] = {}  # likewise, for each parameter
        self.spikes = Spikes()
        self._apply_patterns()

    def _make_hparams_plain(self, **slots: Any) -> None:
        """Check the hyperparameters, and turn them into values that a checkpoint can hold."""
        hparams = self.hparams
        hparams.pop("_instantiator", None)  # a stock LightningCLI's, which would import what a checkpoint names
        hparams.pop("_class_path", None)
        hparams.update(
            {name: plain(value) for name, value in coerce_arguments(LanguageModel.__init__, hparams).items()}
        )
        _require_valid(hparams)
        if hparams["lora"] is not None:
            hparams["lora"] = asdict(LoRA.of(hparams["lora"]))  # with every default filled in
        for name, slot in slots.items():
            hparams[name] = slot
            with suppress(ZooError):  # an unregistered class works until it has to be stored
                hparams[name] = describe(factory_of(slot))
        self._hparams_initial = copy.deepcopy(hparams)  # what a stock Trainer's loggers get

    def _apply_patterns(self) -> None:
        """Freeze what `frozen` names, and refuse now any pattern that matches nothing."""
        trained, frozen = self.net_and_objective(), self.hparams["frozen"] or []
        for pattern in [frozen] if isinstance(frozen, str) else frozen:
            for parameter in matching(trained, pattern, "model.frozen"):
                parameter.requires_grad_(False)
        if frozen and not any(parameter.requires_grad for parameter in trained.parameters()):
            raise ZooError("model.frozen leaves nothing to train.")
        for name in ("lr_scales", "decay_scales"):
            scales(trained, self.hparams[name], f"model.{name}")

    def net_and_objective(self) -> nn.Module:
        return NetAndObjective(self.net, self.objective)

    def forward(self, batch: Batch) -> Tensor:
        """The mean cross-entropy."""
        return cross_entropy(self.net, as_batch(batch))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        if self.losses is None or batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.losses = LossAccumulator(self.trainer, self.objective, batch, batch_idx)
        with collect() as terms:
            sums = self.objective(self.net, batch)
        return self.losses.add(sums, terms, batch)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch = as_batch(batch)
        sums = self.objective.validate(self.net, batch)
        self.validation_metrics.update(sums, self.objective.divisors(batch), batch.n_targets, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        if self.validation_metrics.update_called:
            self.log_dict(self.validation_metrics.compute(), prog_bar=True)
            self.validation_metrics.reset()

    def configure_optimizers(self) -> Optimizer:
        is_parallel = self._trainer is not None and isinstance(self.trainer.strategy, DDPStrategy)
        return self.make_optimizer(
            torch.distributed.group.WORLD if is_parallel and self.trainer.world_size > 1 else None
        )

    def make_optimizer(self, replicas: Any) -> Optimizer:
        """`replicas` is the process group of the ranks that hold the same weights, if there are any."""
        trained = self.net_and_objective()
        # Muon's rate is for whole matrices, so adapters do not count as the blocks' hidden ones.
        blocks = [] if self.lora else [module for module in trained.modules() if isinstance(module, Block)]
        kinds = classify(trained, blocks, getattr(self.net, "head", None), parameter_kinds(trained))
        lr_scales = (self.lora.lr_scales() if self.lora else {}) | (self.hparams["lr_scales"] or {})
        settings = dict(self.hparams, lr_scales=lr_scales)
        pieces, by_width = matrix_pieces(trained), width_scales(self.net, trained, self.hparams["base_width"])
        return make_optimizer(parameter_groups(trained, kinds, settings, pieces, by_width), self.hparams, replicas)

    def configure_callbacks(self) -> list[Callback]:
        return recipe_callbacks(self)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        trainer = self.trainer
        if not trainer.lr_scheduler_configs:  # a subclass's scheduler, or a tuner's, takes the schedule's place
            source = self._source()
            total = trainer.max_steps if source else internals.total_steps(trainer)
            factor = transfer_factor(self.hparams, source.tokens_per_step, total) if source else 1
            set_rates(optimizer, factor * self.schedule(trainer.global_step, total))
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        if self.losses is None:
            return
        if not self.spikes.is_skipping:
            self.losses.update_buffers()
        if internals.is_logging_step(trainer, trainer.global_step + 1):
            values = self.step_values()
            if trainer.loggers or trainer.progress_bar_callback:
                self.log_dict(values, prog_bar=True)
            else:  # only callbacks would read them, and `log_dict` slows every later step
                trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})

    def step_values(self) -> dict[str, float]:
        """What the latest step has to log. Every rank must call this."""
        skipped = {"skipped_steps": float(self.spikes.count)} if self.hparams["skip_spikes"] else {}
        return ({} if self.losses is None else self.losses.values) | skipped

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip as Lightning does, but keep the norm: it also shows whether every gradient is finite."""
        self.grad_norms = gradient_norms(optimizer)
        params = list(self.grad_norms)
        self.grad_norm = joint_norm(self.grad_norms) if params else torch.zeros(())
        if (factor := self.hparams["skip_spikes"]) and self.spikes.judge(self.grad_norm, factor, self.trainer):
            for param in params:  # an optimizer leaves a weight that has no gradient alone, and its state too
                param.grad = None
            return
        if gradient_clip_val:
            clip_gradients(params, gradient_clip_val, gradient_clip_algorithm, self.grad_norm)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        is_there = device.type == "cpu" and isinstance(batch, Batch) and batch.tokens.is_cpu
        return batch if is_there else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def setup(self, stage: str) -> None:
        if source := self._source():
            self._connect(source, training=stage == "fit")
        elif stage == "fit" and (self.hparams["base_batch_tokens"] or self.hparams["base_run_tokens"]):
            raise ZooError("base_batch_tokens and base_run_tokens need a TextData, which knows the tokens of a step.")
        self._speed_up()

    def _connect(self, source: BatchSource, training: bool) -> None:
        """The source takes its default length from the net. Then it gives the accumulation and the tokenizer."""
        net, trainer = self.net, self.trainer
        source.fit_to(net, training)
        source.require_suits(self.objective)
        if training:
            if trainer.max_steps < 1:
                raise ZooError("Set the Trainer's max_steps: the schedule needs the length of the run.")
            _, trainer.accumulate_grad_batches = source.divide(mesh_of(trainer))
            net.has_learned_weights = True
            if self.lora:
                self.lora.train_rows(source.template_tokens())
                self._apply_patterns()
        self.tokenizer, self.validation_metrics = source.tokenizer, ValidationMetrics(source.validation_sets())
        if source.tokenizer is not None:
            net.used_vocab_size, net.start_token = source.tokenizer.vocab_size, first_token(source.tokenizer)

    def _speed_up(self) -> None:
        """Modules are compiled in place, so the weights keep their names."""
        compile, trainer = self.hparams["compile"], self.trainer
        if self.hparams["bf16_stream"]:
            lower_the_stream(self.net)
        if compile and trainer.world_size > 1:
            keep_graphs_whole_under_ddp()
        if compile and getattr(self.net, "activation_checkpointing", False):
            recompute_with_the_same_graphs()
        if compile == "model" and not isinstance(trainer.strategy, FSDP2Strategy):  # which gathers between the blocks
            self.net.compile()
        elif compile:
            for module in self.net.modules():
                if isinstance(module, Block | Head):
                    module.compile()  # the blocks share one graph

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        if self._source():
            saved.pop("loops", None)  # they count micro-batches, which would tie the file to one number of devices
        # A stock LightningCLI would import any class_path among a checkpoint's hyperparameters.
        slots = {name: saved["hyper_parameters"].pop(name, None) for name in SLOTS}
        saved["recipe"] = {name: slot for name, slot in slots.items() if isinstance(slot, str | dict)}
        with suppress(ZooError, AttributeError):  # a net with no description is given to load_from_checkpoint again
            saved |= checkpoint.header(self.net, self.tokenizer)
        if self.lora:
            saved["lora"] = {"scale": self.hparams["lora"]["scale"], "base": self.lora.base}
        if self.hparams["skip_spikes"]:
            saved["spikes"] = {"recent": self.spikes.recent, "count": self.spikes.count}
        self.teachers.leave_out(saved)

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        upgrade_checkpoint(saved)
        if (base := checkpoint.base_in(saved)) and not (self.lora and self.lora.fingerprint == base["fingerprint"]):
            raise ZooError(f"This checkpoint holds adapters for {base['source']}. It needs lora, and that very base.")
        if self.lora:
            self.lora.restore_rows(saved)
        self.teachers.put_back(saved)
        self.spikes = Spikes(**saved.get("spikes", {}))
        if "loops" not in saved and self._trainer is not None:
            internals.skip_to_step(self.trainer, saved["global_step"])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. The net is built from the checkpoint's description, unless you pass `net`."""
        if Path(checkpoint_path).is_dir():
            with TemporaryDirectory() as folder:  # Lightning reads only files
                checkpoint.consolidate(checkpoint_path, file := Path(folder, "whole.ckpt"))
                return cls.load_from_checkpoint(file, *args, **kwargs)
        saved = torch.load(checkpoint_path, map_location="cpu", weights_only=True, mmap=True)
        saved = upgrade_checkpoint(saved) | {"path": Path(checkpoint_path)}
        kwargs = saved.get("recipe", {}) | kwargs
        if "net" not in kwargs:
            kwargs["net"] = _starting_net(saved)
        kwargs.setdefault("weights_only", True)
        model = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        model.net.has_learned_weights = True
        return model

    def _source(self) -> BatchSource | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, BatchSource) else None


class NetAndObjective(nn.Module):
    """The two as one module, with the names that patterns and the optimizer's state go by: the net's keep their own."""

    def __init__(self, net: nn.Module, objective: nn.Module) -> None:
        super().__init__()
        self.net, self.objective = net, objective

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name.removeprefix("net."), parameter


def _starting_net(saved: checkpoint.Checkpoint) -> Decoder:
    """A net to load a checkpoint into. It has the starting weights if the checkpoint has left those out."""
    if checkpoint.base_in(saved):
        return load_base(saved, saved["path"])
    if "reference" in saved:
        start, _ = load(find_base(saved["reference"], saved["path"]))
        return build_with_weights(checkpoint.description_in(saved), start.state_dict())
    return build(checkpoint.description_in(saved))


def _require_valid(settings: Mapping[str, Any]) -> None:
    def named(*keys: str) -> dict[str, Any]:
        return {key: settings[key] for key in keys}

    require_positive(**named("lr", "muon_lr", "embedding_lr", "base_width"))
    require_positive(**named("base_batch_tokens", "base_run_tokens"))
    require_within(0, math.inf, **named("weight_decay", "warmup_steps"))
    require_within(0, 1, **named("momentum"), **{f"betas[{i}]": beta for i, beta in enumerate(settings["betas"])})
    if (factor := settings["skip_spikes"]) is not None and not 1 < factor < math.inf:
        raise ZooError(f"skip_spikes is a factor over the recent gradient norms, so it must be above 1, not {factor}.")
    require_share(**named("decay_share", "final_lr_share"))
    for name in ("lr_scales", "decay_scales"):
        require_within(0, math.inf, **{f"{name}[{key!r}]": value for key, value in (settings[name] or {}).items()})
    if isinstance(name := settings["optimizer"], str) and name not in names(Optimizer):
        raise ZooError(f"optimizer cannot be {name!r}. {suggest(name, names(Optimizer))}")


def lower_the_stream(net: nn.Module) -> None:
    for block in net.modules():
        if isinstance(block, Block):
            block.register_forward_pre_hook(_to_autocast_dtype)


def _to_autocast_dtype(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    x = args[0] if args else None
    if isinstance(x, Tensor) and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type)), *args[1:]
    return None
