"""Continuing prompts of text: one as a stream, or many in batches."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, takewhile, tee
from os.path import commonprefix
from typing import Any

from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError
from zoo.inference.compiled import CompiledDecoder
from zoo.inference.generation import new_tokens
from zoo.inference.sampling import Sampler

_INVALID = "\N{REPLACEMENT CHARACTER}"
_CHARACTER = 4  # the most tokens that one character takes
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def stream(net: Decoder, tokenizer: Tokenizer, prompt: str = "", *args: Any, **options: Any) -> Iterator[str]:
    """Yield the pieces of one prompt's completion. The other arguments are those of `completions`."""
    return chain.from_iterable(completions(net, tokenizer, [prompt], *args, **options))


def completions(
    net: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    *,
    batch_size: int = 8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    special_tokens: bool = False,
    stride: int = 1,
    compile: bool = False,
) -> Iterator[Iterator[str]]:
    """For each prompt, yield its completion as pieces that never split a character. Read each before the next.

    A completion ends at any of the model's end tokens, or just before the first of the `stop` strings. With
    `special_tokens`, a marker in a prompt, such as `<|im_start|>`, is read as that token. See `generate` for the rest.
    """
    compiled, ends = CompiledDecoder(net) if compile else None, tokenizer.end_tokens
    for start in range(0, len(prompts), batch_size):
        batch = [prompt_ids(tokenizer, prompt, special_tokens) for prompt in prompts[start : start + batch_size]]
        samplers = [Sampler(temperature, top_k, top_p, seed) for _ in batch]
        with closing(new_tokens(net, batch, max_new_tokens, samplers, (), stride=stride, compiled=compiled)) as pairs:
            # Each row reads its own copy of the batch's tokens, and the model runs only when one needs more.
            for row, copy in enumerate(tee(pairs, len(batch))):
                tokens = takewhile(lambda token: token not in ends, (token for at, token in copy if at == row))
                yield as_text(tokenizer, batch[row], tokens, stop)


def prompt_ids(tokenizer: Tokenizer, prompt: str, special_tokens: bool) -> list[int]:
    """A prompt's ids, after any start token. An empty prompt becomes end-of-text if the model has no start token."""
    ids = tokenizer.encode(prompt, special_tokens)
    if not (special_tokens and tuple(ids[: len(tokenizer.start)]) == tokenizer.start):
        ids = [*tokenizer.start, *ids]
    return ids or [tokenizer.end_of_text]


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], stop: str | Sequence[str]) -> Iterator[str]:
    """The text of the tokens that follow a prompt, as they arrive."""
    return replaced(_pieces(tokenizer, prompt, tokens), dict.fromkeys(stop_strings(stop)))


def stop_strings(stop: str | Sequence[str]) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop)
    if "" in stops:
        raise ZooError("A stop string cannot be empty.")
    return stops


def for_stdout(text: str) -> str:
    """Text for stdout. On a terminal, control characters are escaped, since it would act on them."""
    if not sys.stdout.isatty():
        return text
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def _pieces(tokenizer: Tokenizer, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decode each token behind those before it: some tokenizers drop a space at the start of a text.

    The library's DecodeStream holds back a run of invalid bytes whole, and decodes all of it again at every token.
    """
    pending: list[int] = []
    shown, piece = tokenizer.decode(before), ""
    for token in tokens:
        pending.append(token)
        text = tokenizer.decode(before + pending)
        piece = text[len(commonprefix([shown, text])) :]  # noqa: RUF071
        if piece and not piece.endswith(_INVALID):  # else the character's last bytes may follow
            yield piece
            before, pending, piece = pending, [], ""
            shown = tokenizer.decode(before)
        elif len(pending) == 2 * _CHARACTER:  # only the last character can still be completed
            yield piece[:-1]
            before, pending, piece = pending[-_CHARACTER:], [], piece[-1:]
            shown = tokenizer.decode(before).removesuffix(piece)
    yield piece


def replaced(pieces: Iterable[str], replacements: Mapping[str, str | None]) -> Iterator[str]:
    """Pass text on with some strings replaced, holding back an end that may begin one. None ends the text there."""
    held, pattern = "", re.compile("|".join(map(re.escape, replacements)) or "(?!)")
    for piece in pieces:
        held += piece
        while match := pattern.search(held):
            replacement = replacements[match[0]]
            if text := held[: match.start()] + (replacement or ""):
                yield text
            if replacement is None:
                return
            held = held[match.end() :]
        safe = next((i for i in range(len(held)) if any(old.startswith(held[i:]) for old in replacements)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
