"""Continuing a prompt as a stream of text."""

from collections.abc import Iterable, Iterator, Sequence

from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError
from zoo.inference.generation import new_tokens
from zoo.inference.sampling import Sampler


def stream(
    net: Decoder,
    tokenizer: Tokenizer,
    prompt: str = "",
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
) -> Iterator[str]:
    """Yield the text that follows a prompt, in pieces that never split a character. Options are those of `generate`.

    It ends at end-of-text, or just before the first of the `stop` strings.
    """
    stops = [stop] if isinstance(stop, str) else list(stop)
    if "" in stops:
        raise ZooError("A stop string cannot be empty.")
    ids = [*tokenizer.start, *tokenizer.encode(prompt)] or [tokenizer.end_of_text]
    pairs = new_tokens(net, [ids], max_new_tokens, [Sampler(temperature, top_k, top_p, seed)], tokenizer.end_of_text)
    return _until(stops, _pieces(tokenizer, ids, (token for _, token in pairs)))


def _pieces(tokenizer: Tokenizer, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decode each token behind those before it: some tokenizers drop a space at the start of a text."""
    pending: list[int] = []
    piece = ""
    for token in tokens:
        pending.append(token)
        piece = tokenizer.decode(before + pending)[len(tokenizer.decode(before)) :]
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):  # else the character's last bytes may follow
            yield piece
            before, pending, piece = pending, [], ""
    yield piece


def _until(stops: list[str], pieces: Iterable[str]) -> Iterator[str]:
    """Pass text on, holding back an end that may turn out to begin a stop string."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        safe = next((i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
