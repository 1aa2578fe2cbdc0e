"""The flags that `zoo generate` and `zoo chat` share, and the model that they ask for."""

import math
from argparse import ArgumentTypeError, Namespace
from contextlib import suppress
from typing import Any

import torch
import yaml

from zoo.cli.arguments import SOURCE, Parser
from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError, require_positive, require_within
from zoo.hardware import best_device
from zoo.inference.sampling import Sampler
from zoo.inference.text import stop_strings
from zoo.io.dtypes import weight_dtype
from zoo.io.loading import load
from zoo.models.lengthen import lengthened

_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "special_tokens", "stride", "compile")


def add_generation_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=SOURCE)
    add("--max_new_tokens", type=int, default=256, metavar="N", help="256 by default")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest token; 0.8 by default")
    add("--top_k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top_p", type=float, default=1.0, metavar="P", help="sample among the fewest tokens with probability P")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add("--special_tokens", action="store_true", help="read markers such as <|im_start|> in the prompt as tokens")
    add(
        "--stride",
        type=int,
        default=1,
        metavar="N",
        help="once the context is full, drop N tokens at a time; faster than 1",
    )
    add("--compile", action="store_true", help="decode faster, after a wait for torch.compile")
    add_device_flags(parser)


def add_switches_flag(parser: Parser) -> None:
    parser.add_argument(
        "--chat_template_kwargs",
        type=_mapping,
        metavar="MAP",
        help="the chat template's switches, as in '{enable_thinking: false}'",
    )


def add_device_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--context_length",
        type=int,
        metavar="N",
        help="the most tokens read at once, in place of the model's own limit",
    )
    add("--device", metavar="D", help="cpu, cuda, cuda:1 or mps; by default the best present")
    add("--dtype", default="float32", metavar="T", help="float32 (the default), bfloat16, float16 or int8")


def generation_options(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `completions` and of `Chat`. Bad values are refused here, with no model loaded."""
    require_within(0, math.inf, max_new_tokens=args.max_new_tokens)
    require_positive(stride=args.stride)
    Sampler(args.temperature, args.top_k, args.top_p, seed=0)
    stop_strings(args.stop)
    return {name: getattr(args, name) for name in _OPTIONS}


def open_model(args: Namespace) -> tuple[Decoder, Tokenizer]:
    dtype, device = weight_dtype(args.dtype, "--dtype"), _device(args.device)
    net, tokenizer = load(args.source, dtype=dtype)
    if args.context_length is not None:
        require_positive(**{"--context_length": args.context_length})
        net = lengthened(net, args.context_length)
        net.context_length = args.context_length  # it may also be shorter
    return net.to(device), tokenizer


def require_utf8(text: str, name: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ZooError(f"{name} holds bytes that are not UTF-8 text.")


def _mapping(text: str) -> dict[str, Any]:
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(value := yaml.safe_load(text), dict):
            return value
    raise ArgumentTypeError(f"{text!r:.40} is not a mapping like '{{enable_thinking: false}}'")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name) if name not in (None, "auto") else best_device()
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ZooError(f"--device {name} is not available. The best one here is {best_device()}.") from None
    return device
