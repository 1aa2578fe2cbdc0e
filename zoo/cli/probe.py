"""`zoo probe`."""

import torch

from zoo.cli import quick_imports
from zoo.cli.arguments import Parser
from zoo.cli.settings import split_values, typed
from zoo.errors import ZooError, require_positive, require_within
from zoo.files import claimed, local_path
from zoo.lab.runner import run_trials
from zoo.lab.workers import Workers, preload


def parser() -> Parser:
    example = "zoo probe tiny_llama.yaml tiny_mamba2.yaml --tasks recall,parity --out probes"
    parser = Parser("probe", "CONFIG [CONFIG ...] --out FOLDER [--config SHARED] [--model.net.* ...]", example)
    add = parser.add_argument
    add("--out", required=True, metavar="FOLDER", help="holds the results")
    add("--tasks", metavar="A,B", help="by default all that `zoo list` shows")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="a variant for each value")
    add("--rates", metavar="A,B", help="the rates to try, in place of the usual three")
    add("--steps", type=int, metavar="N", help="the most steps at each rate, in place of each task's own number")
    add("--seed", type=int, default=0, metavar="N", help="of the weights and the examples; 0 by default")
    add("--workers", type=int, metavar="N", help="models trained at once; by default one per core")
    parser.epilog = "Set a task's option as --recall.length 64. After an interruption, the same command goes on."
    return parser


def main(argv: list[str]) -> None:
    args, configs, shared = parser().parse_with_configs(argv)
    if not configs:
        raise ZooError("Name one or more configs, first: zoo probe CONFIG [CONFIG ...] --out FOLDER")
    require_positive(**{"--steps": args.steps, "--workers": args.workers})
    require_within(0, 2**32, **{"--seed": args.seed})
    args.rates = args.rates and _rates(args.rates)
    preload("zoo.cli.probe_trials", "torch._dynamo")
    with quick_imports():  # these take seconds, during which the workers' server does its own imports
        from zoo.cli.probe_trials import plan
        from zoo.lab.probes.report import accuracies, write_report

    out = local_path(args.out)
    probes, trials = plan(configs, shared, args, out / "trials")
    if (out / "results.csv").exists() and not (out / "trials").is_dir():
        raise ZooError(f"{out} holds a results.csv that is not a probe's. Pass another --out.")
    with claimed(out, f"Another command is using {out}. Wait for it, or pass another --out."):
        workers = Workers(args.workers or torch.get_num_threads(), threads=1)  # so their number changes no result
        outcomes = run_trials(trials, workers, lambda _, one: ", long ".join(filter(None, accuracies(one.rows[-1]))))
        print(f"\n{write_report(probes, outcomes, out)}\n\nWrote report.md, results.csv and accuracy.png in {out}")


def _rates(listed: str) -> list[float]:
    rates = [typed(rate, float, "--rates") for rate in split_values(listed)]
    for rate in rates:
        require_positive(**{"--rates": rate})
    return list(dict.fromkeys(rates))
