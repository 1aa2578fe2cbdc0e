"""The LightningCLI behind `zoo fit`, `zoo validate` and `zoo compare`."""

import math
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from zoo.cli.architecture import is_part
from zoo.cli.settings import Setting
from zoo.errors import ZooError, suggest
from zoo.models.gpt import GPT
from zoo.registry import options
from zoo.training.datamodule import TextData
from zoo.training.messages import quiet
from zoo.training.module import LanguageModel
from zoo.training.trainer import DEFAULTS


class Config(LightningCLI):
    """Parses and type-checks settings into `config`, and seeds the generators. The commands build the rest."""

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
                parser_kwargs={"exit_on_error": False, "dump_header": None},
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
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        defaults = parser.get_defaults()
        known = [key for key in defaults.keys() if key != "config"]  # noqa: SIM118
        for setting in self.settings:
            if not any(setting.key.removesuffix("+") == key or setting.key.startswith(f"{key}.") for key in known):
                raise _error(setting, f"There is no setting {setting.key}. {_nearest(setting.key, known)}")
        try:
            self.config = parser.parse_args([_as_argument(setting) for setting in self.settings])
        except ArgumentError as error:
            raise self._culprit(parser, error) from None
        for key in known:
            value = self.config[key]
            is_missing = value is None and defaults[key] is not None
            if is_missing or (isinstance(value, float) and not math.isfinite(value)):
                raise ZooError(f"{key} is {value}. Give it a finite value, or leave it out.")
        if self.config.seed_everything is False or not 0 <= self.config.seed_everything < 2**32:
            raise ZooError("seed_everything must be a whole number from 0 to 4294967295: the batches follow from it.")

    def _culprit(self, parser: LightningArgumentParser, error: ArgumentError) -> ZooError:
        """jsonargparse's message has a line for each type that it tried. Keep the reasons, and name the setting."""
        reasons = [line.strip(" -") for line in str(error).splitlines()]
        telling = [line for line in reasons[1:] if not line.endswith(":") and "NoneType" not in line] or reasons
        named = [setting for setting in self.settings if f'"{".".join(setting.key.split(".")[:2])}"' in reasons[0]]
        if not named:
            return ZooError("\n".join(reasons[:4]))
        lines = [f"{named[-1].key} cannot be {named[-1].value!r}.", *dict.fromkeys(telling)]
        return _error(named[-1], "\n".join(f"{line:.200}" for line in lines[:4]))

    def instantiate_classes(self) -> None:
        """The model waits for the tokenizer, and the trainer for the run folder."""

    def section(self, name: str) -> dict[str, Any]:
        """The arguments for "model", "data" or "trainer", with the trainer's callbacks and loggers instantiated."""
        try:
            with quiet():
                values = self.parser.instantiate_classes(self.config) if name == "trainer" else self.config
        except Exception as error:
            raise ZooError(f"A callback, logger or plugin of the trainer could not be made: {error}") from None
        return dict(vars(values[name]))

    def dump(self, parts: dict[str, Any], plugins: list[str]) -> str:
        """The text of a config.yaml that repeats this command. `parts` are the descriptions under `model`."""
        with quiet():
            config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        config["model"] = parts | config["model"]
        names = [str(Path(name).absolute()) if name.endswith(".py") else name for name in dict.fromkeys(plugins)]
        return yaml.safe_dump({"plugin": names} | config, sort_keys=False, allow_unicode=True)

    def help(self) -> dict[str, str]:
        """Each flag with its line of help."""
        actions = [action for action in self.parser._actions if action.dest in self.config and action.dest != "config"]
        return {f"--{a.dest}": a.help or "" for a in actions if not isinstance(self.config[a.dest], Namespace)}


def _as_argument(setting: Setting) -> str:
    if setting.key == "allow_breach":  # each one adds to the list
        setting = setting._replace(key="allow_breach+")
    if isinstance(setting.value, str):
        return f"--{setting.key}={setting.value}"
    value = yaml.safe_dump([setting.value], default_flow_style=True, width=math.inf, allow_unicode=True)
    return f"--{setting.key}={value.strip()[1:-1]}"


def _nearest(key: str, known: list[str]) -> str:
    keys = [
        *known,
        "model.net",
        "model.optimizer",
        "model.schedule",
        "model.objective",
        "model",
        "data",
        "trainer",
        "config",
        "plugin",
    ]
    keys += [f"model.net.{name}" for name in options(GPT)]
    name = key.rpartition(".")[2]
    if misplaced := [other for other in keys if other.rpartition(".")[2] == name]:
        return f"Did you mean {misplaced[0]}?"
    advice = suggest(key, keys)
    return advice if advice.startswith("Did") else "--print_config lists them all; the architecture is under model.net."


def _error(setting: Setting, message: str) -> ZooError:
    return ZooError(f"{setting.source}: {message}" if setting.source else message)
