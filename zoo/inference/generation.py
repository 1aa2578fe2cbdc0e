"""Continuing prompts of token ids."""

import math
from collections.abc import Generator, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.components.roles import Decoder
from zoo.errors import ZooError, require_within
from zoo.inference.compiled import CompiledDecoder
from zoo.inference.sampling import Sampler
from zoo.kernels.replay import uses_cuda_graphs
from zoo.models.caching import decodes_from_cache, switch_lengths

MIN_CAPACITY = 2048  # of a PromptCache


class PromptCache:
    """Keeps one sequence's cache between prompts, so that each is read only from where it differs from the last."""

    def __init__(self, net: Decoder) -> None:
        self._net, self._switches = net, switch_lengths(net)
        self._tokens: list[int] = []
        self.cache = KVCache(0)

    def next_logits(self, tokens: list[int]) -> Tensor:
        """(1, vocab_size) logits for what follows `tokens`."""
        net, n_shared = self._net, len(commonprefix([self._tokens, tokens[:-1]]))  # noqa: RUF071
        if any(n_shared <= length < max(len(self._tokens), len(tokens)) for length in self._switches):
            n_shared = 0
        self._tokens = []  # a call that is interrupted leaves the cache half written
        if not (n_shared and len(tokens) <= self.cache.capacity and self.cache.rewind(n_shared)):
            self.cache = KVCache(min(net.context_length, max(2 * len(tokens), MIN_CAPACITY)))
        unread = torch.tensor([tokens[self.cache.length :]], device=next(net.parameters()).device)
        logits = net(unread, cache=self.cache, last_only=True)[:, -1]
        self._tokens = list(tokens)
        return logits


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
    stride: int = 1,
    compile: bool = False,
    embeddings: Tensor | None = None,
    prefix: int | None = None,
    memory: Tensor | None = None,
    memory_mask: Tensor | None = None,
) -> list[list[int]]:
    """The new token ids for each prompt. Each gets the tokens that it would get alone.

    Example:
        [ids] = generate(net, [tokenizer.encode("def ")], max_new_tokens=64, temperature=0.0)

    Args:
        net: The model, on any device. It reads at most the latest `context_length` tokens.
        prompts: Lists of token ids, of any lengths.
        max_new_tokens: The most tokens to add to each prompt.
        temperature: 0 takes the likeliest token; more is more random.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the fewest tokens that hold this much probability.
        seed: Makes sampling repeatable. By default torch's global generator decides.
        end_of_text: A token that ends a continuation and is left out of it, or several: `tokenizer.end_tokens`.
        stride: How many of the oldest tokens are dropped whenever the context is full. Each time costs a whole pass.
        compile: Whether to decode under `torch.compile`. If that fails, a warning says why, and decoding goes on.
        embeddings: (B, P, d_model), which stand ahead of each prompt. A prompt may then be empty.
        prefix: How many positions at the start see each other, those of `embeddings` included.
        memory: (B, S, d_model), for a model with cross-attention.
        memory_mask: (B, S), false on padding.
    """
    samplers = [Sampler(temperature, top_k, top_p, seed) for _ in prompts]
    results: list[list[int]] = [[] for _ in prompts]
    ends = [] if end_of_text is None else torch.as_tensor(end_of_text).flatten().tolist()
    compiled = CompiledDecoder(net) if compile else None
    given = {"embeddings": embeddings, "prefix": prefix, "memory": memory, "memory_mask": memory_mask}
    options = {"stride": stride, "compiled": compiled, **{name: x for name, x in given.items() if x is not None}}
    for row, token in new_tokens(net, prompts, max_new_tokens, samplers, ends, **options):  # type: ignore[arg-type]
        results[row].append(token)
    return results


def new_tokens(
    net: Decoder,
    prompts: Sequence[Sequence[int]],
    limit: int,
    samplers: list[Sampler],
    ends: Sequence[int],
    prompt_cache: PromptCache | None = None,
    *,
    stride: int = 1,
    compiled: CompiledDecoder | None = None,
    **conditions: Any,
) -> Generator[tuple[int, int], None, None]:
    """Yield (row, token) as each token is chosen. A `prompt_cache` serves a single prompt.

    `conditions` are those of `generate`: embeddings, prefix, memory and memory_mask.
    """
    require_within(0, math.inf, max_new_tokens=limit)
    require_within(1, net.context_length + 1, stride=stride)
    rows = [_first_tokens(net, prompt, may_be_empty="embeddings" in conditions) for prompt in prompts]
    unfinished = set(range(len(rows)))
    logits = _next_logits(net, rows, limit, stride, prompt_cache, compiled, conditions)
    was_training = net.training
    net.eval()
    try:
        for _ in range(limit):
            if not unfinished:
                return
            scores = next(logits)[:, : net.used_vocab_size].float()
            if compiled is None or not uses_cuda_graphs(scores.device):
                scores = scores.cpu()
            for row, sampler in enumerate(samplers):
                rows[row].append(token := sampler(scores[row]))
                if token in ends:
                    unfinished.discard(row)
                if row in unfinished:
                    yield row, token
    finally:
        net.train(was_training)


def _first_tokens(net: Decoder, prompt: Sequence[int], may_be_empty: bool) -> list[int]:
    if isinstance(prompt, int | str):
        raise ZooError("prompts must be a list of lists of token ids, such as [tokenizer.encode(text)].")
    tokens = [int(token) for token in prompt]
    if not tokens and may_be_empty:
        return []
    if not tokens and net.start_token is None:
        raise ZooError("This model has no tokenizer to start an empty prompt with. Pass [tokenizer.end_of_text].")
    size = getattr(net, "vocab_size", math.inf)
    for token in tokens:
        require_within(0, size, **{"A token id": token})
    return tokens or [net.start_token or 0]


@torch.inference_mode()
def _next_logits(
    net: Decoder,
    rows: list[list[int]],
    limit: int,
    stride: int,
    prompt_cache: PromptCache | None,
    compiled: CompiledDecoder | None,
    conditions: dict[str, Any],
) -> Iterator[Tensor]:
    """Yield (B, vocab_size) logits for what follows `rows`. The caller adds one token to each row in between."""
    context, embeddings = net.context_length, conditions.get("embeddings")
    if embeddings is not None and (embeddings.dim() != 3 or len(embeddings) != len(rows)):
        raise ZooError(f"embeddings must have the shape ({len(rows)}, P, d_model), but has {tuple(embeddings.shape)}.")
    n_ahead = 0 if embeddings is None else embeddings.size(1)
    if conditions and (total := n_ahead + max(map(len, rows)) + limit - 1) > context:  # cropping would lose them
        raise ZooError(f"That needs {total} positions, but context_length is {context}. Lower max_new_tokens.")

    has_cache, switches = decodes_from_cache(net), switch_lengths(net)
    while not has_cache:  # such a model may mishandle padding too, so it reads each row alone
        alone = [_read(net, [_latest(row, context, stride)], _of_row(conditions, n)) for n, row in enumerate(rows)]
        yield torch.cat(alone)
    # The text is read again where its positions switch, once the context is full, and if compiled code fails.
    while True:
        latest = [_latest(row, context, stride) for row in rows]
        lengths = [n_ahead + len(row) for row in latest]
        to_switches = [switch - length for switch in switches for length in lengths if length <= switch]
        n_steps = min(context - max(lengths), limit, *to_switches)
        if prompt_cache is not None:
            yield prompt_cache.next_logits(latest[0])
            cache = prompt_cache.cache
        else:
            cache = KVCache(max(lengths) + n_steps)
            yield _read(net, latest, conditions | {"cache": cache, "last_only": True})
        # Uncompiled, a PromptCache also takes the single steps, so that it holds them for the next prompt.
        if prompt_cache is None or (compiled is not None and not compiled.has_failed):
            yield from _steps(net, cache, rows, n_steps, compiled)


def _read(net: Any, rows: list[list[int]], options: dict[str, Any]) -> Tensor:
    """The last logits of rows that are padded on the left. `options` go to the net."""
    device, width = next(net.parameters()).device, max(map(len, rows))
    tokens: Any = torch.tensor([[0] * (width - len(row)) + row for row in rows], dtype=torch.long, device=device)
    marks = [[False] * (width - len(row)) + [True] * len(row) for row in rows]
    is_token = torch.tensor(marks, dtype=torch.bool, device=device)
    if (embeddings := options.get("embeddings")) is not None:
        is_token = F.pad(is_token, (embeddings.size(1), 0), value=True)
        order = is_token.byte().argsort(dim=1, stable=True)  # the padding goes ahead of the embeddings
        joined = torch.cat([embeddings, net.embedding(tokens)], 1).take_along_dim(order[..., None], 1)
        tokens, is_token, options = None, is_token.gather(1, order), options | {"embeddings": joined}
    if min(map(len, rows)) < width:
        options = options | {"attention_mask": is_token}
    return net(tokens, **options)[:, -1]


def _of_row(conditions: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: x[row : row + 1] if isinstance(x, Tensor) and x.dim() else x for name, x in conditions.items()}


def _steps(
    net: Decoder, cache: KVCache, rows: list[list[int]], count: int, compiled: CompiledDecoder | None
) -> Iterator[Tensor]:
    if compiled is not None and not compiled.has_failed:
        yield from compiled.next_logits(cache, rows, count)
        return
    device = next(net.parameters()).device
    for _ in range(count):
        yield net(torch.tensor([row[-1:] for row in rows], device=device), cache=cache)[:, -1]


def _latest(row: list[int], context: int, stride: int) -> list[int]:
    """The end of a row that fits the context. Its start moves in whole strides."""
    n_strides = math.ceil(max(len(row) - context, 0) / stride)
    return row[n_strides * stride :]
