"""The LightningCLI behind `zoo fit`, `zoo validate` and `zoo compare`."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from operator import getitem
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentError, Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from zoo.cli.architecture import PART_KEYS, is_part
from zoo.cli.settings import Setting, structure, typed
from zoo.cli.yaml_files import dump_yaml, read_yaml
from zoo.errors import ZooError, suggest
from zoo.models.gpt import GPT
from zoo.registry import options
from zoo.training.datamodule import TextData
from zoo.training.messages import quiet
from zoo.training.module import LanguageModel
from zoo.training.trainer import DEFAULTS, as_list
from zoo.values import Text, is_container, literal, members


class Config(LightningCLI):
    """Parses and type-checks settings into `config`, and seeds the generators. The commands build the rest.

    LightningCLI knows the settings, with their types, defaults and help, and reads those that name a class, such as a
    callback. A plain value goes straight into `config`, because jsonargparse would read its text as YAML once more.
    """

    def __init__(self, settings: list[Setting]) -> None:
        self.settings = [setting for setting in settings if not is_part(setting) and setting.key != "print_config"]
        with quiet():
            super().__init__(
                LanguageModel,
                TextData,
                run=False,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"exit_on_error": False, "dump_header": None, "parser_mode": "json"},
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="A checkpoint to resume from; by default the run folder's newest.")
        add("--save_every_steps", type=int | None, help="Steps between saves, beside those at each validation.")
        add("--save_every_minutes", type=float, default=10.0, help="The most minutes between saves.")
        add("--allow_breach", type=list[str], default=[], help="A check that the model may fail. Repeat it for more.")
        parser.add_class_arguments(
            LanguageModel, "model", skip={"net", "optimizer", "schedule", "objective"}, instantiate=False
        )
        add("--model.pretrained", type=str | None, help="A run, checkpoint, Hugging Face folder or hub name to tune.")
        parser.add_class_arguments(TextData, "data", skip={"tokenizer"}, instantiate=False)
        add("--data.tokenizer", type=str | None, help="bytes (the default), bpe, a hub name or a tokenizer.json.")
        # Without sub_configs, a value such as `cpu` is never mistaken for a file of that name.
        parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False, sub_configs=False)
        parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        defaults = parser.get_defaults()
        kinds = {action.dest: action._typehint for action in parser._actions if hasattr(action, "_typehint")}
        self.values = {key: defaults[key] for key, kind in kinds.items() if _is_plain(kind)}
        of_classes = []
        for setting in self.settings:
            key = next((key for key in kinds if setting.is_under(key) or setting.key == f"{key}+"), None)
            if key is None:
                raise setting.error(f"There is no setting {setting.key}. {_nearest(setting.key, list(kinds))}")
            if key in self.values:
                self.values[key] = _updated(self.values[key], setting, key, kinds[key])
            else:
                of_classes.append(setting)
        self.classes = self._parse_classes(parser, of_classes)
        self.config = self._with_values(self.classes.clone())
        if self.config.seed_everything is False or not 0 <= self.config.seed_everything < 2**32:
            raise ZooError("seed_everything must be a whole number from 0 to 4294967295: the batches follow from it.")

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
        """The model waits for the tokenizer, and the trainer for the run folder."""

    def section(self, name: str) -> dict[str, Any]:
        """The arguments for "model", "data" or "trainer", with the trainer's callbacks and loggers instantiated."""
        if name != "trainer":
            return dict(vars(self.config[name]))
        try:
            with quiet():
                made = self.parser.instantiate(self.classes)
        except Exception as error:
            raise ZooError(f"A callback, logger or plugin of the trainer could not be made: {error}") from None
        return dict(vars(self._with_values(made).trainer))

    def dump(self, parts: dict[str, Any], plugins: list[str]) -> str:
        """The text of a config.yaml that repeats this command. `parts` are the descriptions under `model`."""
        with quiet():
            config = json.loads(self.parser.dump(self.classes, format="json", skip_unset=False))
        for key in self.values:
            *sections, name = key.split(".")
            reduce(getitem, sections, config)[name] = self.config[key]
        config["model"] = parts | config["model"]
        names = [str(Path(name).absolute()) if name.endswith(".py") else name for name in dict.fromkeys(plugins)]
        return dump_yaml({"plugin": names} | config)

    def help(self) -> dict[str, str]:
        """Each flag with its line of help."""
        actions = [action for action in self.parser._actions if action.dest in self.config and action.dest != "config"]
        return {f"--{a.dest}": a.help or "" for a in actions if not isinstance(self.config[a.dest], Namespace)}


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
            added = structure(setting.value) if isinstance(setting.value, Text) else setting.value
            return typed([*as_list(old), *as_list(added)], kind, key)
        if setting.key == key:
            return typed(setting.value, kind, key)
        name = Text(setting.key.removeprefix(f"{key}."))  # it may hold dots
        return (old if isinstance(old, dict) else {}) | typed({name: setting.value}, kind, key)
    except ZooError as error:
        raise setting.error(error) from None


def _as_argument(setting: Setting, spell: Callable[[Text], str]) -> str:
    """A setting that names a class, or one of its options, as a flag. Lists and mappings are JSON."""

    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: spelt(item) for name, item in value.items()}
        if isinstance(value, list):
            return [spelt(item) for item in value]
        return spell(value) if isinstance(value, Text) else value

    value = structure(setting.value) if isinstance(setting.value, Text) else setting.value
    if setting.key.count(".") == 1:  # a file may hold the class and its options
        value = [_from_file(item) for item in value] if isinstance(value, list) else _from_file(value)
    value = spelt(value)
    return f"--{setting.key}={value if isinstance(value, str) else json.dumps(value, default=str)}"


def _from_file(value: Any) -> Any:
    is_file = isinstance(value, str) and Path(value).suffix and Path(value).is_file()
    return read_yaml(Path(value), value) if is_file else value


def _without_exponent(text: Text) -> str:
    number = literal(text)
    return str(number if type(number) is int and "e" in text.lower() else text)


def _nearest(key: str, known: list[str]) -> str:
    keys = [*known, *PART_KEYS, "model", "data", "trainer", "config", "plugin"]
    keys += [f"model.net.{name}" for name in options(GPT)]
    name = key.rpartition(".")[2]
    if misplaced := [other for other in keys if other.rpartition(".")[2] == name]:
        return f"Did you mean {misplaced[0]}?"
    return suggest(key, keys, otherwise="--print_config lists them all; the architecture is under model.net.")
