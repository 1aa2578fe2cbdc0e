"""`zoo generate`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from zoo.cli.arguments import Parser
from zoo.cli.generation_flags import add_generation_flags, generation_options, open_model, require_utf8
from zoo.errors import ZooError, require_positive
from zoo.files import local_path
from zoo.inference.text import completions, for_stdout, stream

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")


def parser() -> Parser:
    parser = Parser("generate", "SOURCE [options]", 'zoo generate distilbert/distilgpt2 --prompt "Once upon a time"')
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue; it is printed too")
    either.add_argument(
        "--prompts", metavar="FILE", help='a prompt on each line, or a .jsonl of {"prompt": ...}; prints JSON lines'
    )
    parser.add_argument("--batch_size", type=int, default=8, metavar="N", help="prompts at a time; 8 by default")
    add_generation_flags(parser)
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse(argv)
    require_positive(**{"--batch_size": args.batch_size})
    if args.prompts is None:
        _continue_prompt(args)
    else:
        _continue_file(args)


def _continue_prompt(args: Namespace) -> None:
    require_utf8(args.prompt, "--prompt")
    options = generation_options(args)  # which are checked before the model loads
    pieces = stream(*open_model(args), args.prompt, **options)
    first = next(pieces, "")  # so that a refusal leaves stdout empty
    print(for_stdout(args.prompt + first), end="", flush=True)
    for piece in pieces:
        print(for_stdout(piece), end="", flush=True)
    if sys.stdout.isatty():
        print()


def _continue_file(args: Namespace) -> None:
    prompts, options = _read_prompts(local_path(args.prompts)), generation_options(args)
    texts = completions(*open_model(args), prompts, batch_size=args.batch_size, **options)
    for prompt, pieces in zip(prompts, texts, strict=True):
        print(json.dumps({"prompt": prompt, "completion": "".join(pieces)}), flush=True)


def _read_prompts(path: Path) -> list[str]:
    """A prompt for each line that is not blank. Its spaces are kept, since they change what follows."""
    if (suffix := path.suffix.lower()) in _TABLES:
        raise ZooError(f"--prompts cannot read a table such as {path}. Save its prompts as a .txt or a .jsonl.")
    try:
        text = path.read_text("utf-8", errors="surrogateescape")
    except OSError as error:
        raise ZooError(f"Could not read --prompts {path}: {error.strerror}.") from None
    prompts = []
    for number, line in enumerate(text.split("\n"), start=1):
        place, line = f"{path}, line {number}", line.removeprefix("\ufeff")  # files that were joined have a BOM each
        require_utf8(line, place)
        if "\0" in line:
            raise ZooError(f"{place} holds a NUL byte. Save the file as UTF-8 text.")
        if line.strip():
            prompts.append(_prompt_in(line, place) if suffix in _JSON_LINES else line)
    if not prompts:
        raise ZooError(f"{path} holds no prompts.")
    return prompts


def _prompt_in(line: str, place: str) -> str:
    advice = 'Write one {"prompt": "..."} on each line.'
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        raise ZooError(f"{place} is not JSON. {advice}") from None
    if not (isinstance(row, dict) and isinstance(prompt := row.get("prompt"), str)):
        raise ZooError(f'{place} has no text under "prompt". {advice}')
    require_utf8(prompt, place)
    return prompt
