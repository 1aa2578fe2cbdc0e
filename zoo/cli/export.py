"""`zoo export`."""

from zoo.cli.arguments import SOURCE, Parser
from zoo.io.export import export
from zoo.io.loading import load


def parser() -> Parser:
    parser = Parser("export", "SOURCE FOLDER", "zoo export runs/mine my-model")
    parser.add_argument("source", metavar="SOURCE", help=SOURCE)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse(argv)
    export(*load(args.source), args.folder)
    print(f"Wrote {args.folder}. In transformers: AutoModelForCausalLM.from_pretrained({args.folder!r})")
