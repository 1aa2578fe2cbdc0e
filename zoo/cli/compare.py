"""`zoo compare`."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from zoo.cli.arguments import Parser
from zoo.cli.assemble import assemble
from zoo.cli.settings import Settings, split_values
from zoo.errors import Interrupted, ZooError, require_positive
from zoo.lab.comparison import Variant, train_all
from zoo.lab.report import write_report

_OURS = ("seed_everything", "trainer.default_root_dir", "ckpt_path", "trainer.fast_dev_run", "print_config")


def parser() -> Parser:
    example = "zoo compare tiny_gpt.yaml --vary model.net.block.mlp=MLP,SwiGLU --seeds 3 --out mlps"
    parser = Parser("compare", "CONFIG [CONFIG ...] --out FOLDER [options of zoo fit]", example)
    parser.add_argument("--out", required=True, metavar="FOLDER", help="holds the runs and the report")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs per variant; 3 by default")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help="a variant for each value")
    parser.epilog = "The first variant is the baseline. After an interruption, the same command goes on."
    return parser


def main(argv: list[str]) -> None:
    args, rest = parser().parse_known_args(argv)
    configs = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    shared = rest[len(configs) :] + [word for plugin in args.plugin for word in ("--plugin", plugin)]
    require_positive(**{"--seeds": args.seeds})
    choices = list(_choices(configs, args.vary))
    if len(choices) < 2:
        raise ZooError("Give two or more configs, or one config and --vary KEY=A,B. See `zoo compare --help`.")

    out, variants = Path(args.out), []
    for number, (name, config, flags) in enumerate(choices, start=1):
        print(f"Checking {name}", flush=True)
        try:
            variants.append(_prepare(name, ["--config", config, *shared, *flags], out, number, args.seeds))
        except ZooError as error:
            raise ZooError(f"{name}: {error}".replace("another --trainer.default_root_dir", "another --out")) from None
        if variants[-1].val_text != variants[0].val_text:
            raise ZooError(f"{name} and {variants[0].name} have different validation text, so they do not compare.")
    if stop := train_all(variants):
        raise Interrupted(stop, "Stopped. The same command goes on from here.")
    print(f"\n{write_report(variants, out)}\nWrote results.csv, report.md and curves.png in {out}")


def _choices(configs: list[str], varied: list[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each variant's name, config and own flags."""
    stems = [Path(config).stem for config in configs]
    for config, stem in zip(configs, stems, strict=True):
        for values in itertools.product(*map(_values, varied)):
            label = [stem if stems.count(stem) == 1 else config] if len(configs) > 1 else []
            label += [f"{key.rpartition('.')[2]}={value}" for key, value in values]
            yield " ".join(label), config, [f"--{key}={value}" for key, value in values]


def _values(varied: str) -> list[tuple[str, str]]:
    """`key=a,{b: 1, c: 2}` as (key, text) pairs."""
    key, _, listed = varied.lstrip("-").partition("=")
    if not (values := split_values(listed)):
        raise ZooError(f"--vary {varied} names no values. Write it as --vary model.lr=0.001,0.003.")
    return [(key, value) for value in values]


def _prepare(name: str, argv: list[str], out: Path, number: int, n_seeds: int) -> Variant:
    """Do all that `zoo fit` would do before training, for every seed's folder, the checks of the model included."""
    for setting in Settings(argv):
        if setting.key in _OURS and not setting.source:
            raise ZooError(f"zoo compare does not take --{setting.key}. It has --seeds and --out.")
    variant = Variant(name, argv, [out / "runs" / f"variant{number}-seed{seed}" for seed in range(n_seeds)])
    for seed in range(n_seeds):
        job, _ = assemble(Settings(variant.arguments(seed)), compared=True)
        variant.finished.append(job.finished)
    if job.trainer.limit_val_batches != 1.0 or type(job.trainer.limit_val_batches) is int:
        raise ZooError("Scores must cover the whole validation split. Leave trainer.limit_val_batches out.")
    for note in job.run.notes:
        print(note)
    if "val_check_interval" not in job.config["trainer"]:  # a curve needs more points than the last
        variant.argv.append(f"--trainer.val_check_interval={math.ceil(job.run.max_steps / 4)}")
    variant.describe(job)
    return variant
