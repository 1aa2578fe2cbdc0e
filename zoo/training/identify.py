"""Collecting a run's identity from its model, data and trainer. Everything counts, except what is listed as free."""

import argparse
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from zoo.components.roles import Decoder, description_of
from zoo.hashing import fingerprint
from zoo.models.lora import is_of_adapter
from zoo.registry import PARTS, class_and_options, describe, factory_of, flatten, is_built_in, keys_at_default
from zoo.runs.contents import Contents, is_plain, tensor_hash, weights_hash
from zoo.runs.identity import DRAWN, LIBRARY_ATTRIBUTE, MODULES, PRETRAINED, RunIdentity, Settings, Sketch
from zoo.training.loaders import FREE_SETTINGS, LoaderSource, class_config
from zoo.training.module import SLOTS, LanguageModel
from zoo.training.source import BatchSource, constructor_parameters
from zoo.training.trainer import as_list
from zoo.training.validation import ValidationMetrics
from zoo.users_code import code_hash, is_users, values_read_by

_FREE_SETTINGS = ("model.compile", "model.net.activation_checkpointing")
_FREE_TRAINER_OPTIONS = {
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "deterministic", "benchmark", "inference_mode"),
    *("max_steps", "min_steps", "max_epochs", "max_time", "default_root_dir", "use_distributed_sampler"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    *("limit_val_batches", "limit_test_batches", "limit_predict_batches"),
    *("logger", "log_every_n_steps", "profiler", "detect_anomaly", "barebones", "model_registry"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "enable_autolog_hparams"),
}
_OBSERVERS = (
    *(lightning_callbacks.ProgressBar, lightning_callbacks.ModelSummary, lightning_callbacks.Checkpoint),
    *(lightning_callbacks.LearningRateMonitor, lightning_callbacks.DeviceStatsMonitor),
    *(lightning_callbacks.ThroughputMonitor, lightning_callbacks.EarlyStopping, lightning_callbacks.Timer),
)
# Attributes that Lightning or zoo sets as a model runs, or that only repeat its settings.
_OF_ANY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
_OF_A_LOADED_NET = ("family", "source", "has_learned_weights")
_FREE_ATTRIBUTES = {
    LightningModule: {*vars(LightningModule()), "_hparams", "_hparams_name", "_hparams_initial", *FREE_SETTINGS},
    LanguageModel: {"lora", "schedule", "teachers", "tokenizer", "losses", "grad_norm", "grad_norms", "spikes"},
    Decoder: {"_call", "activation_checkpointing", "used_vocab_size", "start_token", *_OF_A_LOADED_NET},
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Code = set[Callable[..., Any]]


def model_config(model: LightningModule, arguments: Settings) -> Settings:
    """A model's settings, in plain values only."""
    if not isinstance(model, LanguageModel):
        return class_config(model, arguments)
    hparams = {name: describe(factory_of(x) if name in SLOTS else x) for name, x in model.hparams.items()}
    hparams |= {name: list(value) for name, value in hparams.items() if type(value) is tuple}
    return {"net": description_of(model.net)} | hparams


def identify(
    model: LightningModule, trainer: Settings, data: RunIdentity, arguments: Settings
) -> tuple[RunIdentity, Code]:
    """The identity of a run on this data, and the user's classes and functions that it found.

    Args:
        model: With the weights that the run starts from.
        trainer: The trainer's options.
        data: As `identify_data` gives it.
        arguments: What the model's class was called with, if that is known.
    """
    contents = Contents(ignored=(Trainer, Logger, LightningModule, Metric, Optimizer))
    contents.counted_elsewhere = {id(x) for x in (*model.modules(), *model.parameters(), *model.buffers())}
    settings, optional = _settings(model, arguments, contents)
    classes = _users_classes(model)
    weights, draws = _weights(model)
    values = settings | data.values | _trainer_options(trainer, contents) | _modules(model, contents) | weights
    code = classes.union(contents.code)
    return RunIdentity(values | _globals_of(code) | _hashes_of(classes), optional | data.optional, draws), code


def identify_data(source: BatchSource | LoaderSource, seed: int, arguments: Settings) -> tuple[RunIdentity, Code]:
    """The data's part of a run's identity, and the user's code in it."""
    if isinstance(source, BatchSource):
        identity, code = source.identity(), set[Any]()
        values = flatten(identity, "data.") | {"trainer.limit_train_batches (windows)": source.max_windows}
        optional = keys_at_default(identity, constructor_parameters(type(source)), "data.")
    else:
        values, optional, code = source.identity(arguments), set(), set(source.contents.code)
    cls = type(source if isinstance(source, BatchSource) else source.owner)
    code = code | {cls} if _is_users_class(cls) else code
    return RunIdentity({"seed_everything": seed} | values | _hashes_of(code) | _globals_of(code), optional), code


def _settings(model: LightningModule, arguments: Settings, contents: Contents) -> tuple[Settings, set[str]]:
    """The settings, and which of them are at their defaults."""
    if not isinstance(model, LanguageModel):
        given = flatten(dict(model.hparams) | arguments, "model.")
        given = {key: x for key, x in given.items() if not key.startswith("model._") and key[6:] not in FREE_SETTINGS}
        settings = {key: contents.summary(value) for key, value in given.items()}
        return settings | {"model.class_path": type(model).__name__}, set()
    config, parameters = model_config(model, {}), constructor_parameters(type(model))
    at_default = keys_at_default(config, parameters, "model.")
    for name in SLOTS:  # their defaults are names
        if config.get(name) == describe(factory_of(parameters[name].default)):
            at_default |= flatten({name: config[name]}, "model.").keys()
    # A teacher is identified by its weights, not by its path.
    free = {*_FREE_SETTINGS, *(f"model.objective.{name}" for name in model.objective.pinned_sources())}
    return {key: value for key, value in flatten(config, "model.").items() if key not in free}, at_default


def _trainer_options(options: Settings, contents: Contents) -> Settings:
    options = dict(options)
    clip, algorithm = float(options.pop("gradient_clip_val", 0)), options.pop("gradient_clip_algorithm", "norm")
    values = {"trainer.gradient_clip_val": clip, "trainer.gradient_clip_algorithm": algorithm if clip else None}
    plugins = [*as_list(options.pop("plugins", None)), options.get("strategy")]
    acting = {
        "callbacks": [one for one in as_list(options.pop("callbacks", None)) if not _only_observes(one)],
        "plugins": [one for one in plugins if is_users(type(one))],
    }
    for name, objects in acting.items():
        if objects:
            values[f"trainer.{name}"] = [type(one).__name__ for one in objects]
            values[f"trainer.{name} (their settings)"] = contents.hash(objects)
    defaults = inspect.signature(Trainer.__init__).parameters
    for name in options.keys() & defaults.keys() - _FREE_TRAINER_OPTIONS:
        if options[name] != defaults[name].default:
            values[f"trainer.{name}"] = contents.summary(options[name])
    return values


def _only_observes(callback: Any) -> bool:
    """A user's subclass of one of Lightning's observers may do anything, so it needs `observes_only` too."""
    is_lightnings = isinstance(callback, _OBSERVERS) and not is_users(type(callback))
    return is_lightnings or getattr(callback, "observes_only", False)


def _modules(model: LightningModule, contents: Contents) -> Settings:
    """The classes, attributes and hooks of the modules. A LanguageModel's settings cover its built-in parts."""
    modules = {name: module for name, module in model.named_modules() if not isinstance(module, ValidationMetrics)}
    described = {*model.net.modules(), model, model.objective} if isinstance(model, LanguageModel) else set()
    attributes: dict[str, list[Any]] = defaultdict(list)
    for module in modules.values():
        cls = type(module)
        is_metric = isinstance(module, Metric)  # its private attributes are its state
        is_own = _is_users_class(cls) and not is_metric
        free = _OF_ANY_MODULE.union(*(names for base, names in _FREE_ATTRIBUTES.items() if isinstance(module, base)))
        for name, value in vars(module).items():
            if name in free:
                continue
            if is_own or (callable(value) and is_users(value) and not is_metric):
                attributes[f"{cls.__name__}.{name} (attribute)"].append(contents.summary(value))
            elif module not in described and not name.startswith("_"):
                attributes[f"{cls.__name__}.{name} {LIBRARY_ATTRIBUTE}"].append(contents.summary(_as_setting(value)))
        for name in module._non_persistent_buffers_set if is_own or module not in described else ():
            if (buffer := getattr(module, name, None)) is not None and not buffer.is_meta:
                attributes[f"{cls.__name__}.{name} (attribute)"].append(tensor_hash(buffer))
    values = {key: x[0] if x.count(x[0]) == len(x) else fingerprint(x) for key, x in attributes.items()}
    if not described:
        values[MODULES] = fingerprint({name: type(module).__name__ for name, module in modules.items()})
        if evaluating := [name for name, module in modules.items() if not module.training]:
            values["model (its modules in eval mode)"] = fingerprint(evaluating)
    if hooks := list(_users_hooks(model)):
        values["model (its hooks)"] = contents.hash(hooks)
    return values


def _as_setting(value: Any) -> Any:
    """What counts of a library module's attribute: a plain value, a function's name, or a config of transformers'."""
    if callable(getattr(value, "to_dict", None)):
        return {name: x for name, x in value.to_dict().items() if name not in ("transformers_version", "_name_or_path")}
    return value if is_plain(value) else getattr(value, "__name__", None)


def _globals_of(code: Code) -> Settings:
    """The global settings and data that the code reads. Other global objects, such as a logger, are left out."""
    kinds = (dict, list, tuple, Tensor, np.ndarray, argparse.Namespace, SimpleNamespace)
    read = {path: value for one in code for path, value in values_read_by(one).items()}
    read = {path: x for path, x in read.items() if is_plain(x) or isinstance(x, kinds) or dataclasses.is_dataclass(x)}
    contents = Contents(ignored=(Trainer, Logger, LightningModule))
    return {f"{path} (global attribute)": contents.summary(value) for path, value in read.items()}


def _users_hooks(model: LightningModule) -> Iterator[tuple[str, str, Any]]:
    for name, owner in (*model.named_modules(), *model.named_parameters()):
        for kind in _HOOKS:
            for hook in (getattr(owner, kind, None) or {}).values():
                if not getattr(hook, "__module__", "").startswith("zoo."):
                    yield name, kind, hook


def _weights(model: LightningModule) -> tuple[Settings, Settings]:
    """Hashes of the starting weights, and a sketch of each that may have been drawn at random."""
    state = {name: x for name, x in nn.Module.state_dict(model).items() if isinstance(x, Tensor)}
    state = {name: x for name, x in state.items() if not nn.parameter.is_lazy(x) and not x.is_meta}
    teachers = model.teachers.hashes if isinstance(model, LanguageModel) else {}
    values: Settings = {"model.objective (its teacher)": " ".join(teachers.values())} if teachers else {}
    loaded: dict[str, Tensor] = {}
    for prefix, net in model.named_modules():
        if isinstance(net, Decoder) and net.has_learned_weights and f"{prefix}." not in teachers:
            own = net.state_dict(prefix=f"{prefix}.")
            loaded |= {name: x for name, x in own.items() if not is_of_adapter(name)}
    if loaded:
        values[PRETRAINED] = weights_hash(loaded)
    drawn = {name: x for name, x in state.items() if name not in loaded and not name.startswith(tuple(teachers))}
    draws = {name: Sketch.of(tensor) for name, tensor in drawn.items()}
    values[DRAWN] = fingerprint({name: sketch.hash for name, sketch in draws.items()})
    frozen = [name for name, x in model.named_parameters() if not (x.requires_grad or name.startswith(tuple(teachers)))]
    return values | ({"model (its frozen weights)": fingerprint(frozen)} if frozen else {}), draws


def _hashes_of(code: Code) -> Settings:
    hashes: dict[str, set[str]] = defaultdict(set)
    for one in code:
        hashes[f"{one.__name__} (its code)"].add(code_hash(one))
    return {key: " ".join(sorted(values)) for key, values in sorted(hashes.items())}


def _users_classes(model: LightningModule) -> Code:
    used: set[Any] = {type(module) for module in model.modules()}
    if isinstance(model, LanguageModel):
        used |= {class_and_options(factory_of(model.hparams["optimizer"]))[0], type(model.schedule)}
    return {cls for cls in used if _is_users_class(cls)}


def _is_users_class(cls: Any) -> bool:
    """A registered part, a model or a DataModule counts as the user's even if it comes from an installed package."""
    is_chosen = cls in PARTS.values() or issubclass(cls, LightningModule | LightningDataModule)
    return is_users(cls) or (is_chosen and not is_built_in(cls))
