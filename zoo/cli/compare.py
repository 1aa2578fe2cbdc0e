"""`zoo compare`."""

from zoo.cli import quick_imports
from zoo.cli.arguments import Parser
from zoo.errors import ZooError, require_positive
from zoo.files import claimed, local_path
from zoo.lab.workers import preload


def parser() -> Parser:
    example = "zoo compare tiny_gpt.yaml --vary model.net.block.mlp=MLP,SwiGLU --tune --equal flops --out mlps"
    parser = Parser("compare", "[CONFIG ...] --out FOLDER [options of zoo fit]", example)
    add = parser.add_argument
    add("--out", required=True, metavar="FOLDER", help="holds the runs and the report")
    add("--seeds", type=int, default=3, metavar="N", help="runs per variant; 3 by default")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="a variant for each value")
    add("--metric", metavar="NAME", help="the logged figure to judge by; by default val_bpb, or else val_loss")
    add("--maximize", action="store_true", help="a higher --metric is better")
    add("--tune", action="store_true", help="first find each variant's best rates")
    add("--equal", choices=("tokens", "flops", "seconds"), help="give each variant the baseline's cost")
    add("--ladder", default="1", metavar="N", help="compare at N sizes, each twice the last; or at KEY=A,B,C")
    add("--grow", metavar="heads,depth", help="what grows on a ladder of N sizes, beside the width")
    add("--workers", type=int, metavar="N", help="runs at once; by default one per GPU, or per core for small models")
    parser.epilog = (
        "The first variant is the baseline; the others inherit nothing from it. Put shared settings in flags or\n"
        "--config FILE, which override every variant. After an interruption, the same command goes on."
    )
    return parser


def main(argv: list[str]) -> None:
    args, configs, shared = parser().parse_with_configs(argv)
    require_positive(**{"--seeds": args.seeds, "--workers": args.workers})
    if args.maximize and not args.metric:
        raise ZooError("--maximize goes with a --metric, such as --metric val_accuracy.")
    preload("zoo.cli.variants", "zoo.lab.comparison.report", "torch._dynamo", "matplotlib.backends.backend_agg")
    with quick_imports():  # these take seconds, during which the workers' server does its own imports
        from zoo.cli.settings import split_values, typed
        from zoo.cli.variants import command_lines, listed_values
        from zoo.lab.comparison.ladder import grown_rungs, listed_rungs
        from zoo.lab.comparison.metric import Metric
        from zoo.lab.comparison.report import write_report
        from zoo.lab.comparison.schedule import Comparison
        from zoo.lab.comparison.variant import Candidate

    lines = enumerate(command_lines(configs, args.vary, shared), start=1)
    candidates = [Candidate(line.name, f"variant{number}", line.assemble, line.varied) for number, line in lines]
    if len(candidates) < 2 and args.ladder == "1":
        raise ZooError("Give two or more configs, --vary KEY=A,B or a --ladder. See `zoo compare --help`.")
    out, metric = local_path(args.out), Metric(args.metric, -1 if args.maximize else 1) if args.metric else None
    if args.grow is not None and ("=" in args.ladder or args.ladder == "1"):
        raise ZooError("--grow goes with a number of sizes, such as --ladder 4.")
    if "=" in args.ladder:
        rungs = listed_rungs(candidates, listed_values(args.ladder, "--ladder"))
    else:
        rungs = grown_rungs(candidates, typed(args.ladder, int, "--ladder"), split_values(args.grow or ""))
    comparison = Comparison(rungs, out, args.seeds, args.tune, args.equal, metric, args.workers)
    with claimed(out, f"Another comparison is using {out}. Wait for it, or pass another --out."):
        comparison.run()
        print(f"\n{write_report(comparison)}\n\nWrote report.md, results.csv, results.tex and the plots in {out}")
        print("runs.csv names each run's folder.")
