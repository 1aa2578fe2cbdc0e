"""Continuing prompts of token ids."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.components.roles import Decoder, accepts
from zoo.errors import ZooError, require_within
from zoo.inference.prompt_cache import PromptCache
from zoo.inference.sampling import Sampler


def generate(
    net: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    end_of_text: int | Sequence[int] | None = None,
) -> list[list[int]]:
    """The new token ids for each prompt. Each gets the tokens that it would get alone.

    Example:
        [ids] = generate(net, [tokenizer.encode("def ")], max_new_tokens=64, temperature=0.0)

    Args:
        net: The model, on any device. It always reads the latest `context_length` tokens.
        prompts: Lists of token ids, of any lengths.
        max_new_tokens: The most tokens to add to each prompt.
        temperature: 0 takes the likeliest token; more is more random.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the fewest tokens that hold this much probability.
        seed: Makes sampling repeatable. By default torch's global generator decides.
        end_of_text: A token that ends a continuation and is left out of it, or several: `tokenizer.end_tokens`.
    """
    samplers = [Sampler(temperature, top_k, top_p, seed) for _ in prompts]
    results: list[list[int]] = [[] for _ in prompts]
    ends = [] if end_of_text is None else torch.as_tensor(end_of_text).flatten().tolist()
    for row, token in new_tokens(net, prompts, max_new_tokens, samplers, ends):
        results[row].append(token)
    return results


def new_tokens(
    net: Decoder,
    prompts: Sequence[Sequence[int]],
    limit: int,
    samplers: list[Sampler],
    ends: Sequence[int],
    prompt_cache: PromptCache | None = None,
) -> Iterator[tuple[int, int]]:
    """Yield (row, token) as each token is chosen. A `prompt_cache` serves a single prompt."""
    require_within(0, math.inf, max_new_tokens=limit)
    rows = [_first_tokens(net, prompt) for prompt in prompts]
    unfinished = set(range(len(rows)))
    logits, was_training = _next_logits(net, rows, limit, prompt_cache), net.training
    net.eval()
    try:
        for _ in range(limit):
            if not unfinished:
                return
            for row, scores in enumerate(next(logits)[:, : net.used_vocab_size].float().cpu()):
                rows[row].append(token := samplers[row](scores))
                if token in ends:
                    unfinished.discard(row)
                if row in unfinished:
                    yield row, token
    finally:
        net.train(was_training)


def _first_tokens(net: Decoder, prompt: Sequence[int]) -> list[int]:
    if isinstance(prompt, int | str):
        raise ZooError("prompts must be a list of lists of token ids, such as [tokenizer.encode(text)].")
    tokens = [int(token) for token in prompt]
    if not tokens and net.start_token is None:
        raise ZooError("This model has no tokenizer to start an empty prompt with. Pass [tokenizer.end_of_text].")
    size = getattr(net, "vocab_size", math.inf)
    for token in tokens:
        require_within(0, size, **{"A token id": token})
    return tokens or [net.start_token or 0]


@torch.inference_mode()
def _next_logits(net: Decoder, rows: list[list[int]], limit: int, prompt_cache: PromptCache | None) -> Iterator[Tensor]:
    """Yield (B, vocab_size) logits for what follows `rows`. The caller adds one token to each row in between."""
    device = next(net.parameters()).device
    while not accepts(net, "cache", "attention_mask", "last_only"):
        yield torch.cat([net(torch.tensor([row[-net.context_length :]], device=device))[:, -1] for row in rows])
    while prompt_cache is not None:
        yield prompt_cache.next_logits(net, rows[0][-net.context_length :])
    while True:  # once the context is full, every token crops it and fills a new cache
        latest = [row[-net.context_length :] for row in rows]
        width = max(map(len, latest))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in latest], device=device)
        real = torch.tensor([[False] * (width - len(row)) + [True] * len(row) for row in latest])
        cache = KVCache(min(net.context_length, width + limit))
        yield net(tokens, attention_mask=None if real.all() else real.to(device), cache=cache, last_only=True)[:, -1]
        while cache.length < cache.capacity:
            yield net(torch.tensor([row[-1:] for row in rows], device=device), cache=cache)[:, -1]
