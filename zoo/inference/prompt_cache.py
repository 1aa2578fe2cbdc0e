"""A cache that outlives one prompt, so that the next is read only from where it differs."""

from os.path import commonprefix

import torch
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.components.roles import Decoder

MIN_CAPACITY = 2048


class PromptCache:
    """The cache of one sequence under one model, with the tokens that it holds."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self.cache = KVCache(0)

    def next_logits(self, net: Decoder, tokens: list[int]) -> Tensor:
        """(1, vocab_size) logits for what follows `tokens`."""
        n_shared = len(commonprefix([self._tokens, tokens[:-1]]))  # noqa: RUF071
        self._tokens = []  # a call that is interrupted leaves the cache half written
        if not (n_shared and len(tokens) <= self.cache.capacity and self.cache.rewind(n_shared)):
            self.cache = KVCache(min(net.context_length, max(2 * len(tokens), MIN_CAPACITY)))
        unread = torch.tensor([tokens[self.cache.length :]], device=next(net.parameters()).device)
        logits = net(unread, cache=self.cache, last_only=True)[:, -1]
        self._tokens = list(tokens)
        return logits
