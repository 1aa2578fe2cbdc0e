"""From the command line of `zoo probe` to its trials."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from zoo import registry
from zoo.cli.architecture import describe_net, describe_part, is_net
from zoo.cli.lightning_cli import ZooCLI
from zoo.cli.settings import Setting, Settings, split_values
from zoo.cli.variants import CommandLine, command_lines
from zoo.components.roles import description_of
from zoo.errors import ZooError, require_choice, suggest
from zoo.io.loading import load
from zoo.lab.probes.examples import LONGER, Examples, require_valid
from zoo.lab.probes.probe import RATES, Probe, small_net
from zoo.lab.probes.tasks import Task, task_name
from zoo.lab.runner import Trial
from zoo.lab.workers import Workers

_FLAGS = ("--tasks", "--vary", "--rates", "--steps", "--seed", "--workers", "--plugin", "--allow_breach")
_SET_BY_THE_TASK = ("model.net.vocab_size", "model.net.context_length")

_Plan = tuple[list[Probe], list[Trial], list[str]]  # the last is what to tell the user


def plan(configs: list[str], shared: list[str], args: Namespace, folder: Path) -> tuple[list[Probe], list[Trial]]:
    """Each variant is checked in a worker of its own, so that one variant's plugin cannot affect another."""
    lines = list(command_lines(configs, args.vary, shared))
    names = [line.name for line in lines]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ZooError(f"{twice[0]} is given twice.")
    plans = Workers(1, threads=1).map(partial(_plan, args, folder), lines, lambda _, one: print(*one[2], sep="\n"))
    return [probe for one in plans for probe in one[0]], [trial for one in plans for trial in one[1]]


def _plan(args: Namespace, folder: Path, line: CommandLine) -> _Plan:
    settings = Settings(line.argv)
    known = {task_name(registry.PARTS[name]): name for name in _task_classes()}
    own = [setting for setting in settings if not setting.source and not any(map(setting.is_under, known))]
    _require_relevant(own)
    config = ZooCLI([setting for setting in settings if setting.source or setting in own]).config
    pretrained = config.model.pretrained and description_of(load(config.model.pretrained)[0])
    net, kept = describe_net(settings, pretrained), [setting.key.removeprefix("model.net.") for setting in own]

    probes = []
    for name in dict.fromkeys(split_values(args.tasks or "") or known):
        require_choice("--tasks", name, known)
        description = describe_part(name, known[name], Task, settings)
        task = registry.instantiate(Task, description)
        require_valid(task)
        small, steps = small_net(net, task, kept), args.steps or task.steps
        guessing = [Examples(task, args.seed).guessing(times * task.length) for times in (1, LONGER)]
        for rate in args.rates or RATES:
            probes.append(
                Probe(line.name, name, small, description, rate, steps, args.seed, settings.plugins, guessing)
            )
    notes = probes[0].check(config.allow_breach)
    return probes, [probe.trial(folder) for probe in probes], notes


def _task_classes() -> list[str]:
    """The tasks' registered names. A user's come last, so that they replace built-in ones of the same name."""
    return sorted(registry.names(Task), key=lambda name: not registry.is_built_in(registry.PARTS[name]))


def _require_relevant(flags: list[Setting]) -> None:
    for setting in flags:
        if setting.key in _SET_BY_THE_TASK:
            raise ZooError(
                f"Each task sets {setting.key}. For longer examples, pass a flag such as --recall.length 64."
            )
        if not is_net(setting) and setting.key != "allow_breach":
            raise ZooError(
                f"zoo probe does not take --{setting.key}: of the settings, it reads --model.net.* alone. "
                + suggest(f"--{setting.key}", _FLAGS)
            )
