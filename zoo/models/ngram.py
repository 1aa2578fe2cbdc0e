"""A GPT that also embeds the last few tokens together."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.components.context import Context
from zoo.errors import require_positive, require_within
from zoo.models.gpt import GPT
from zoo.registry import register

_FACTOR, _PRIME = 1_000_003, 2**31 - 1  # of the hash; stored weights depend on both


@register
class NGramGPT(GPT):
    """Adds to each token's embedding a learned vector for the pair that it ends, one for the triple, and so on.

    The blocks then need not learn to spell, which saves most of a short run on bytes.

    Args:
        longest_ngram: The most tokens that are embedded together.
        ngram_rows: Vectors for each length. A hash picks one, so different n-grams may share it.
    """

    def __init__(self, *args: Any, longest_ngram: int = 3, ngram_rows: int = 4096, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_within(2, self.context_length + 1, longest_ngram=longest_ngram)
        require_positive(ngram_rows=ngram_rows)
        self.longest_ngram, self.ngram_rows = longest_ngram, ngram_rows
        self.ngrams = nn.Embedding((longest_ngram - 1) * ngram_rows, self.embedding.embedding_dim)
        nn.init.zeros_(self.ngrams.weight)

    def embed(self, tokens: Tensor, context: Context) -> Tensor:
        seen, places = _history(tokens, context)
        hashes, rows = tokens * _FACTOR % _PRIME, []
        for back in range(1, self.longest_ngram):
            earlier = seen.gather(1, (places - back).clamp(min=0)) + 1
            hashes = (hashes + earlier * (context.positions >= back)) * _FACTOR % _PRIME  # 0 before the text begins
            rows.append(hashes % self.ngram_rows + (back - 1) * self.ngram_rows)
        return super().embed(tokens, context) + self.ngrams(torch.stack(rows)).sum(0)


def _history(tokens: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """All real tokens so far, cached ones too, in order; and where each of `tokens` stands among them, (B, T)."""
    seen = tokens
    if context.cache is not None:  # which keeps them as it would keep one head's keys
        seen = context.cache.extend(tokens[:, None, :, None], tokens[:, None, :, None])[0][:, 0, :, 0]
    if context.real is not None:
        return seen.gather(1, context.real.byte().argsort(dim=1, descending=True, stable=True)), context.positions
    return seen, torch.arange(seen.size(1) - tokens.size(1), seen.size(1), device=tokens.device).expand_as(tokens)
