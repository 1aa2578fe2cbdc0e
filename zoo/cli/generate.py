"""`zoo generate`."""

import sys

import torch

from zoo.cli.arguments import SOURCE, Parser
from zoo.errors import ZooError
from zoo.hardware import best_device
from zoo.inference.text import printable, stream
from zoo.io.dtypes import float_dtype
from zoo.io.loading import load


def parser() -> Parser:
    parser = Parser("generate", "SOURCE [options]", 'zoo generate distilbert/distilgpt2 --prompt "Once upon a time"')
    add = parser.add_argument
    add("source", metavar="SOURCE", help=SOURCE)
    add("--prompt", default="", metavar="TEXT", help="the text to continue; it is printed too")
    add("--max_new_tokens", type=int, default=256, metavar="N", help="256 by default")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest token; 0.8 by default")
    add("--top_k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top_p", type=float, default=1.0, metavar="P", help="sample among the fewest tokens with probability P")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--device", metavar="D", help="cpu, cuda, cuda:1 or mps; by default the best present")
    add("--dtype", default="float32", metavar="T", help="float32 (the default), bfloat16 or float16")
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse(argv)
    dtype = float_dtype(args.dtype, "--dtype")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        raise ZooError("--prompt holds bytes that are not UTF-8 text.")
    device = _device(args.device)
    net, tokenizer = load(args.source, dtype=dtype)
    net.to(device)
    sampling = {name: getattr(args, name) for name in ("top_k", "top_p", "seed", "stop")}
    pieces = stream(net, tokenizer, args.prompt, args.max_new_tokens, args.temperature, **sampling)
    first = next(pieces, "")  # so that a refusal leaves stdout empty
    print(printable(args.prompt + first), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    if sys.stdout.isatty():
        print()


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name) if name not in (None, "auto") else best_device()
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ZooError(f"--device {name} is not available. The best one here is {best_device()}.") from None
    return device
