"""Turning configs and `--vary` into variants, each a command line of `zoo fit`."""

import importlib.util
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zoo.cli.lightning_cli import make_job
from zoo.cli.settings import Settings, split_values
from zoo.errors import ZooError
from zoo.training.job import Job

_SET_BY_COMPARE = ("seed_everything", "trainer.default_root_dir", "ckpt_path", "trainer.fast_dev_run", "print_config")


class CommandLine(NamedTuple):
    name: str
    argv: list[str]
    varied: dict[str, str]  # what sets it apart: the config, if there are several, and each varied setting

    def __str__(self) -> str:
        return self.name

    def assemble(self, overrides: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
        """The job of one run in a comparison, and its config.yaml."""
        given = Settings(self.argv)
        for setting in given:
            is_start = setting.key == "ckpt_path" and setting.value is not None
            if setting.key in _SET_BY_COMPARE and (is_start or not setting.source):
                raise ZooError(f"zoo compare does not take --{setting.key}. It has --seeds and --out.")
        if all(given.last(f"trainer.{name}") in (None, "auto") for name in ("devices", "strategy")):
            overrides = overrides | {"trainer.devices": 1}  # the workers share out the devices
        argv = [*self.argv, *(f"--{key}={x if type(x) is str else json.dumps(x)}" for key, x in overrides.items())]
        job, config = make_job(Settings(argv), compared=True)
        if job.trainer.world_size > 1:  # Lightning starts the other ranks by repeating this process's command
            sys.modules["__main__"].__spec__ = importlib.util.find_spec("zoo.__main__")
            sys.argv[1:] = ["fit", *argv]
        return job, config


def command_lines(configs: list[str], varied: list[str], shared: list[str]) -> Iterator[CommandLine]:
    """One for each config and each combination of the varied values."""
    stems = [Path(config).stem for config in configs]
    for config, values in itertools.product(configs or [""], itertools.product(*map(listed_values, varied))):
        stem = Path(config).stem
        words = [stem if stems.count(stem) == 1 else config] if len(configs) > 1 or not values else []
        apart = ({"config": words[0]} if words else {}) | dict(values)
        words += [f"{key.rpartition('.')[2]}={value}" for key, value in values]
        flags = [f"--{key}={value}" for key, value in values]
        yield CommandLine(
            " ".join(words) or "model", [*(["--config", config] if config else []), *shared, *flags], apart
        )


def listed_values(varied: str, flag: str = "--vary") -> list[tuple[str, str]]:
    """`key=a,{b: 1, c: 2}` as (key, text) pairs."""
    key, _, listed = varied.lstrip("-").partition("=")
    if not (values := split_values(listed)):
        raise ZooError(f"{flag} {varied} names no values. Write it as {flag} KEY=A,B.")
    return [(key, value) for value in values]
