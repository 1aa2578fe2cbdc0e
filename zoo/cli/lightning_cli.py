"""The LightningCLI behind `zoo fit`, `zoo validate` and `zoo compare`."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import reduce
from operator import getitem
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentError, Namespace
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from zoo.cli.architecture import PART_KEYS, describe_net, describe_recipe, is_part
from zoo.cli.language_model import is_text, make_data, net_and_data
from zoo.cli.settings import Setting, Settings, structure, typed
from zoo.cli.yaml_files import read_yaml
from zoo.deferred import defer_weights
from zoo.errors import ZooError, suggest, users_errors
from zoo.files import local_path
from zoo.io import checkpoint
from zoo.io.checkpoint import Checkpoint, base_in
from zoo.io.lora_base import find_base
from zoo.models.gpt import GPT
from zoo.plugins import load_plugins
from zoo.registry import Description, find, options
from zoo.runs.identity import PRETRAINED
from zoo.training.datamodule import TextData
from zoo.training.job import Job
from zoo.training.messages import quiet
from zoo.training.module import SLOTS, LanguageModel
from zoo.training.trainer import DEFAULTS, STORED_OPTIONS, as_list, is_fsdp2
from zoo.values import RawScalar, is_container, literal, members, plain

_JOB_OPTIONS = ("ckpt_path", "save_every_steps", "save_every_minutes", "keep_every_steps", "allow_breach")
_READ_EARLIER = ("print_config", "model.class_path", "data.class_path")


class ZooCLI(LightningCLI):
    """Parses and type-checks settings into `config`, seeds the generators, and makes `model` and `datamodule`.

    jsonargparse knows the settings, with their types, defaults and help, and reads those that name a class, such as a
    callback. A plain value goes straight into `config`, because jsonargparse would read its text as YAML once more.
    The registry reads the parts of a `LanguageModel`.

    Args:
        settings: Later ones override earlier ones.
        saved: The checkpoint that `ckpt_path` names.
        parse_only: Whether to make no model and no data.
    """

    def __init__(self, settings: list[Setting], saved: Checkpoint | None = None, parse_only: bool = True) -> None:
        self.settings, self.saved, self.parse_only = _with_dpo_lr(settings), saved, parse_only
        model_class = _class_named("model", settings, LanguageModel, LightningModule)
        data_class: Any = _class_named("data", settings, TextData, LightningDataModule)
        has_own_loaders = model_class.train_dataloader is not LightningModule.train_dataloader
        if has_own_loaders and not any(setting.is_under("data") for setting in settings):
            data_class = None
        self.classes: dict[str, Any] = {"model": model_class, "data": data_class}
        self.has_parts = issubclass(model_class, LanguageModel)
        self.net: Description = {}
        with quiet():
            super().__init__(
                model_class,
                data_class,
                run=False,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"exit_on_error": False, "dump_header": None, "parser_mode": "json"},
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="A checkpoint to resume from, or to fork into a new folder.")
        add("--save_every_steps", type=int | None, help="Steps between saves, beside those at each validation.")
        add("--save_every_minutes", type=float, default=10.0, help="The most minutes between saves.")
        add("--keep_every_steps", type=int | None, help="Steps between checkpoints that are kept, as step-N.ckpt.")
        add("--allow_breach", type=list[str], default=[], help="A check that the model may fail. Repeat it for more.")
        # Without sub_configs, a value such as `cpu` is never mistaken for a file of that name.
        alike: dict[str, Any] = {"instantiate": False, "fail_untyped": False, "sub_configs": False}
        parser.add_class_arguments(
            self.classes["model"], "model", skip={"net", *SLOTS} if self.has_parts else None, **alike
        )
        if self.has_parts:
            add(
                "--model.pretrained",
                type=str | None,
                help="A run, checkpoint, Hugging Face folder or hub name to tune.",
            )
        if data_class := self.classes["data"]:
            parser.add_class_arguments(data_class, "data", skip={"tokenizer"} if is_text(data_class) else None, **alike)
        if is_text(data_class):
            add("--data.tokenizer", type=str | None, help="bytes (the default), bpe, a hub name or a tokenizer.json.")
        parser.add_class_arguments(Trainer, "trainer", **alike)
        parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        defaults, self.required = parser.get_defaults(), [action.dest for action in parser._actions if action.required]
        for action in parser._actions:
            action.required = False  # --help and --print_config need none, and jsonargparse sees no plain value
        kinds = {action.dest: action._typehint for action in parser._actions if hasattr(action, "_typehint")}
        self.values = {key: defaults.get(key) for key, kind in kinds.items() if _is_plain(kind) and key.count(".") < 2}
        of_classes = []
        for setting in self.settings:
            if (self.has_parts and is_part(setting)) or setting.key in _READ_EARLIER:
                continue
            key = next((key for key in kinds if setting.is_under(key) or setting.key == f"{key}+"), "")
            is_dataclass = "." in setting.key and any(known.startswith(f"{setting.key}.") for known in kinds)
            if not key and not is_dataclass:
                raise setting.error(f"There is no setting {setting.key}. {self._nearest(setting.key, list(kinds))}")
            is_users = self.classes.get(key.partition(".")[0]) not in (None, LanguageModel, TextData)
            if (
                is_users
                and key in self.values
                and re.fullmatch(r"[-+]?\.?inf", str(setting.value))
                and kinds[key] is not str
            ):
                self.values[key] = float(str(setting.value).replace(".", ""))  # which zoo's own settings refuse
            elif key in self.values:
                self.values[key] = _updated(self.values[key], setting, key, kinds[key])
            else:
                of_classes.append(setting)
        self.parsed = self._parse_classes(parser, of_classes)
        self.config = self._with_values(self.parsed.clone())
        if self.config.seed_everything is False or not 0 <= self.config.seed_everything < 2**32:
            raise ZooError("seed_everything must be a whole number from 0 to 4294967295: the batches follow from it.")

    def _nearest(self, key: str, known: list[str]) -> str:
        keys, advice = [*known, "model", "data", "trainer", "config", "plugin"], "--print_config lists them all"
        if self.has_parts:
            keys += [*PART_KEYS, *(f"model.net.{name}" for name in options(GPT))]
            advice += "; the architecture is under model.net"
        name = key.rpartition(".")[2]
        if misplaced := [other for other in keys if other.rpartition(".")[2] == name]:
            return f"Did you mean {misplaced[0]}?"
        return suggest(key, keys, otherwise=f"{advice}.")

    def _parse_classes(self, parser: LightningArgumentParser, settings: list[Setting]) -> Namespace:
        with suppress(ArgumentError):
            return parser.parse_args([_as_argument(setting, str) for setting in settings])
        try:  # jsonargparse takes 1e3 for no integer
            return parser.parse_args([_as_argument(setting, _without_exponent) for setting in settings])
        except ArgumentError as error:
            raise self._culprit(error) from None

    def _with_values(self, config: Namespace) -> Namespace:
        for key, value in self.values.items():
            config[key] = value
        return config

    def _culprit(self, error: ArgumentError) -> ZooError:
        """jsonargparse's message has a line for each type that it tried. Keep the reasons, and name the setting."""
        reasons = [line.strip(" -") for line in str(error).splitlines()]
        telling = [line for line in reasons[1:] if not line.endswith(":") and "NoneType" not in line] or reasons
        named = [setting for setting in self.settings if f'"{".".join(setting.key.split(".")[:2])}"' in reasons[0]]
        if not named:
            return ZooError("\n".join(reasons[:4]))
        lines = [f"{named[-1].key} cannot be {named[-1].value!r}.", *dict.fromkeys(telling)]
        return named[-1].error("\n".join(f"{line:.200}" for line in lines[:4]))

    def instantiate_classes(self) -> None:
        """The trainer waits for the run folder, which `Job` finds."""
        if self.parse_only:
            return
        if missing := [key for key in self.required if self.config.get(key) is None]:
            raise ZooError(f"Set --{', --'.join(missing)}: there is no default.")
        model, data, data_class = self.section("model"), self.section("data"), self.classes["data"] or (lambda: None)
        if self.has_parts:
            with self.building():
                net, self.net, self.datamodule = net_and_data(self.settings, model, data_class, data, self.saved)
                del model["pretrained"]
                self.model = self.classes["model"](net, **model, **describe_recipe(self.settings))
        else:
            with users_errors("The model or its data could not be made"):
                with self.building():
                    self.model = self.classes["model"](**model)
                self.datamodule = make_data(data_class, data, self.saved)

    def building(self) -> AbstractContextManager[None]:
        """The context in which to make the model. Under FSDP2, no rank is to hold all of it."""
        strategy = self.config.trainer.strategy
        return defer_weights() if is_fsdp2(getattr(strategy, "class_path", strategy)) else nullcontext()

    def section(self, name: str) -> dict[str, Any]:
        """The arguments for "model", "data" or "trainer", with those that name a class instantiated."""
        try:
            with quiet():
                made = self.parser.instantiate(Namespace({name: self.parsed.get(name, Namespace())}))
        except Exception as error:
            what = "A callback, logger or plugin" if name == "trainer" else "An argument"
            raise ZooError(f"{what} of the {name} could not be made: {error}") from None
        return dict(vars(self._with_values(made).get(name, Namespace())))

    def dump(self, plugins: list[str]) -> dict[str, Any]:
        """A config that repeats this command."""
        with quiet():
            config = json.loads(self.parser.dump(self.parsed, format="json", skip_unset=False))
        for key in self.values:
            *sections, name = key.split(".")
            reduce(getitem, sections, config)[name] = plain(self.config[key])
        if self.has_parts:
            net = self.net or ({} if self.config.model.pretrained else describe_net(self.settings))
            config["model"] = {"net": net} | describe_recipe(self.settings) | config["model"]
        for name, cls in self.classes.items():
            if cls not in (None, LanguageModel, TextData):
                config[name] = {"class_path": f"{cls.__module__}.{cls.__name__}", "init_args": config.get(name, {})}
        names = [str(Path(name).absolute()) if name.endswith(".py") else name for name in dict.fromkeys(plugins)]
        return {"plugin": names} | config

    def help(self) -> dict[str, str]:
        """Each flag with its line of help."""
        helps = {action.dest: action.help for action in self.parser._actions if hasattr(action, "_typehint")}
        return {f"--{key}": text or self._default_of(key) for key, text in helps.items()}

    def _default_of(self, key: str) -> str:
        return "Required." if key in self.required else f"{self.config.get(key)} by default."


def make_job(settings: Settings, compared: bool = False) -> tuple[Job, dict[str, Any]]:
    """The job, and its config.yaml. With `compared`, a weight that gets no gradient is an error."""
    layers, saved = with_stored_settings(settings)
    cli = ZooCLI(layers, saved, parse_only=False)
    cli.config.allow_breach = list(dict.fromkeys(cli.config.allow_breach))
    config = cli.dump(settings.plugins)
    config["ckpt_path"] = None
    job = Job(
        cli.model,
        cli.datamodule,
        seed=cli.config.seed_everything,
        name=settings.name,
        home=settings.home,
        arguments={name: config.get(name, {}).get("init_args", {}) for name in cli.classes},
        compared=compared,
        **{name: cli.config[name] for name in _JOB_OPTIONS},
        **cli.section("trainer"),
    )
    if saved:  # config.yaml goes on with this run. It names the checkpoint only for what no setting can say.
        config["trainer"]["default_root_dir"] = str(job.run.folder)
        lacks_tokenizer = isinstance(job.data, TextData) and not cli.config.data.tokenizer
        if (lacks_tokenizer or PRETRAINED in job.run.identity.values) and not cli.config.get("model.pretrained"):
            config["ckpt_path"] = str(job.run.last)
    return job, config


def with_stored_settings(settings: Settings) -> tuple[list[Setting], Checkpoint | None]:
    """The settings on top of those of the checkpoint that `ckpt_path` names, and that checkpoint."""
    path = settings.last("ckpt_path")
    saved = None if path in (None, "last") else checkpoint.read(local_path(path), verified=False)
    for name, class_path in saved.get("run", {}).get("classes", {}).items() if saved else ():
        if not settings.has(f"{name}.class_path"):
            raise ZooError(
                f"The {name} of {path} is a {class_path}, and zoo imports nothing by itself.\n"
                f"Add --config with the run's config.yaml, or name the class with --{name}."
            )
    stored = stored_settings(saved, str(path))
    if settings.last("trainer.max_epochs"):  # it takes the place of the stored length
        stored = [setting for setting in stored if setting.key != "trainer.max_steps"]
    return [*stored, *settings, *_keeping_the_bpe(saved, settings)], saved


def stored_settings(saved: Checkpoint | None, source: str) -> list[Setting]:
    """The settings of a checkpoint's run. None of them can name code to import."""
    config: dict[str, Any] = saved.get("run", {}).get("config", {}) if saved else {}
    if not saved or not config:
        return []
    values = {"seed_everything": config["seed_everything"], "allow_breach": saved["run"].get("breaches", [])}
    for section in ("model", "data"):
        given = config.get(section, {})
        if "class_path" in given:  # a class of the user's, whose options may name further classes
            given = {name: x for name, x in given["init_args"].items() if isinstance(x, int | float)}
        values |= {f"{section}.{name}": value for name, value in given.items()}
    values |= {f"trainer.{name}": value for name, value in config.get("trainer", {}).items() if name in STORED_OPTIONS}

    values.pop("model.pretrained", None)  # the checkpoint holds the weights, and any tokenizer from elsewhere
    if values.get("data.tokenizer") not in ("bytes", "bpe"):
        values.pop("data.tokenizer", None)
    if base := base_in(saved) or saved.get("reference"):  # but LoRA and DPO leave out the starting model
        values |= {"model.pretrained": str(find_base(base, saved["path"])), "data.tokenizer": None}
    return [Setting(key, value, source) for key, value in values.items()]


def _keeping_the_bpe(saved: Checkpoint | None, settings: Settings) -> list[Setting]:
    """A fork onto other text keeps its parent's BPE, where the settings would train another of the same size."""
    stored = saved.get("run", {}).get("config", {}).get("data", {}) if saved else {}
    names = ("tokenizer", "vocab_size")
    is_same = all(settings.last(f"data.{name}") in (None, str(stored.get(name))) for name in names)
    is_kept = stored.get("tokenizer") == "bpe" and is_same and settings.has("data.path")
    return [Setting(f"data.{name}", None) for name in names] if is_kept else []


def _with_dpo_lr(settings: list[Setting]) -> list[Setting]:
    """`dpo_lr` sets `model.lr` if the objective trains on pairs. As always, a later setting overrides it."""
    others = [one for one in settings if one.key != "dpo_lr"]
    if len(others) == len(settings) or not find(describe_recipe(others)["objective"]["class_path"]).reads_pairs:
        return others
    return [one._replace(key="model.lr") if one.key == "dpo_lr" else one for one in settings]


def _class_named(section: str, settings: list[Setting], default: type, base: type) -> Any:
    """The class that `model.class_path` or `data.class_path` names."""
    setting = next((one for one in reversed(settings) if one.key == f"{section}.class_path"), None)
    if setting is None or setting.value in (None, default.__name__):
        return default
    module, _, name = str(setting.value).rpartition(".")
    if not module:
        raise setting.error(f"{setting.key} takes a module and a class, such as mine.{name}.")
    load_plugins([module])
    cls = getattr(sys.modules[module], name, None)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise setting.error(f"{setting.key}: {module} has no {base.__name__} named {name}.")
    return cls


def _is_plain(kind: Any) -> bool:
    """Whether an annotation allows no class that jsonargparse would have to make."""
    return all(
        all(map(_is_plain, get_args(member)))
        if is_container(member)
        else member in (Any, ..., NoneType, bool, int, float, str, timedelta) or get_origin(member) is Literal
        for member in members(kind)
    )


def _updated(old: Any, setting: Setting, key: str, kind: Any) -> Any:
    """A setting replaces the value. `--key+ item` adds to a list, and `--key.name value` to a mapping."""
    try:
        if setting.key in (f"{key}+", "allow_breach"):  # which always adds
            added = structure(setting.value) if isinstance(setting.value, RawScalar) else setting.value
            return typed([*as_list(old), *as_list(added)], kind, key)
        if setting.key == key:
            return typed(setting.value, kind, key)
        name = RawScalar(setting.key.removeprefix(f"{key}."))  # it may hold dots
        return (old if isinstance(old, dict) else {}) | typed({name: setting.value}, kind, key)
    except ZooError as error:
        raise setting.error(error) from None


def _as_argument(setting: Setting, spell: Callable[[RawScalar], str]) -> str:
    """A setting that names a class, or one of its options, as a flag. Lists and mappings are JSON."""

    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: spelt(item) for name, item in value.items()}
        if isinstance(value, list):
            return [spelt(item) for item in value]
        return spell(value) if isinstance(value, RawScalar) else value

    value = structure(setting.value) if isinstance(setting.value, RawScalar) else setting.value
    if setting.key.count(".") == 1:  # a file may hold the class and its options
        value = [_from_file(item) for item in value] if isinstance(value, list) else _from_file(value)
    value = spelt(value)
    return f"--{setting.key}={value if isinstance(value, str) else json.dumps(value, default=str)}"


def _from_file(value: Any) -> Any:
    is_file = isinstance(value, str) and Path(value).suffix and Path(value).is_file()
    return read_yaml(Path(value), value) if is_file else value


def _without_exponent(text: RawScalar) -> str:
    number = literal(text)
    return str(number if type(number) is int and "e" in text.lower() else text)
