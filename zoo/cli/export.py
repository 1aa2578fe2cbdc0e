"""`zoo export`."""

import shlex
from argparse import Namespace

import torch

from zoo.cli.arguments import SOURCE, Parser
from zoo.deferred import defer_weights
from zoo.errors import ZooError
from zoo.files import local_path
from zoo.io.dtypes import float_dtype
from zoo.io.export import export
from zoo.io.loading import load
from zoo.io.peft.export import export_adapter
from zoo.io.remote import MODEL_TYPE
from zoo.runs.folder import BEST, stored_record, worse_than_best


def parser() -> Parser:
    parser = Parser("export", "SOURCE FOLDER [options]", "zoo export runs/mine my-model")
    parser.add_argument("source", metavar="SOURCE", help=SOURCE)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--dtype", default="float32", metavar="T", help="float32 (the default), bfloat16 or float16")
    parser.add_argument("--family", metavar="NAME", help="the model_type to write, where several express the model")
    parser.add_argument("--remote_code", action="store_true", help="also write a model that no family expresses")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run as a PEFT adapter, not merged")
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse(argv)
    folder, dtype = local_path(args.folder), float_dtype(args.dtype, "--dtype")
    (_export_adapter if args.adapter else _export_model)(args, dtype)
    run = local_path(args.source)
    if (record := stored_record(run)) and (advice := worse_than_best(run, record["parent"])):
        command = ["zoo", "export", str(run / BEST), f"{folder}-best", *["--adapter"] * args.adapter]
        print(f"{advice}\nTo export the best: {shlex.join(command)}")


def _export_adapter(args: Namespace, dtype: torch.dtype) -> None:
    if args.family or args.remote_code:
        raise ZooError("An adapter has the family of its base. Leave out --family and --remote_code.")
    base = export_adapter(args.source, args.folder, dtype)
    print(f"Wrote {args.folder}, an adapter for {base}.")
    # Without a dtype, transformers takes the base's own. In bf16, the logits would be far from those of the run.
    print(f"In peft: AutoPeftModelForCausalLM.from_pretrained({args.folder!r}, dtype='float32')")


def _export_model(args: Namespace, dtype: torch.dtype) -> None:
    with defer_weights():  # so that memory holds one weight at a time
        net, tokenizer = load(args.source, dtype=dtype)
    family = export(net, tokenizer, args.folder, dtype=dtype, family=args.family, remote_code=args.remote_code)
    call = f"from_pretrained({args.folder!r}{', trust_remote_code=True' if family == MODEL_TYPE else ''})"
    print(f"Wrote {args.folder}, a {family} model. In transformers: AutoModelForCausalLM.{call}")
    if files := sorted(local_path(args.folder).glob("plugins/**/*.py")):
        print("It holds the code that your parts need. Read it before you share the folder:", *files, sep="\n  ")
