"""Decoding under torch.compile, a block at a time, so that layers of one kind share one compilation."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.components.cache import KVCache
from zoo.components.experts import MixtureOfExperts
from zoo.components.fixed_cache import FixedCache
from zoo.components.roles import Block, Decoder, decodes_from_cache
from zoo.kernels import cuda_graphs, tracing

_MAX_GRAPHS = 256  # Dynamo counts those of all models and batch sizes together, and by default stops at 8
_OPTIONS: dict[str, Any] = {"size_asserts": False}  # they repeat Dynamo's guards, in every layer of every step


class CompiledDecoder:
    """Takes the single-token steps of a model. Prompts are read eagerly, so their lengths cause no compilation."""

    def __init__(self, net: Decoder) -> None:
        self.net, self.has_failed = net, False
        self._twin: Decoder | None = None
        if not decodes_from_cache(net):
            self._give_up(f"{type(net).__name__}.forward does not take cache, attention_mask and last_only.")
        elif any(isinstance(module, MixtureOfExperts) for module in net.modules()):
            self._give_up("a graph would run all experts, where eager code runs only the chosen ones.")

    def _give_up(self, reason: str) -> None:
        self.has_failed = True
        warnings.warn(f"Decoding without compilation: {reason}", stacklevel=2)

    def next_logits(self, filled: KVCache, rows: list[list[int]], count: int) -> Iterator[Tensor]:
        """Yield the logits that follow each row's last token, `count` times, or fewer if the model does not compile."""
        try:
            yield from self._next_logits(filled, rows, count)
        except Exception as error:  # one that is not the compiler's will come again from the eager path
            self._give_up(tracing.reason(error))

    def _next_logits(self, filled: KVCache, rows: list[list[int]], count: int) -> Iterator[Tensor]:
        if count == 0:
            return
        if self._twin is None:
            self._twin = _compiled_twin(self.net)
        device = next(self.net.parameters()).device
        cache, tokens = FixedCache(filled, device), torch.zeros(len(rows), 1, dtype=torch.long, device=device)
        step: Callable[[], Tensor] | None = None
        for _ in range(count):
            tokens.copy_(torch.tensor([row[-1:] for row in rows]))
            if cache.length == cache.capacity:
                cache.grow()
                step = None
            if step is None:
                logits, step = _first_step(self._twin, tokens, cache)
            else:
                logits = step()
            cache.move_on()
            yield logits[:, -1]


def _first_step(net: Decoder, tokens: Tensor, cache: FixedCache) -> tuple[Tensor, Callable[[], Tensor]]:
    """The logits of the first step on new buffers, and the function that takes the further ones."""
    for buffer in cache.buffers:
        torch._dynamo.maybe_mark_dynamic(buffer, 2)  # one graph serves every capacity
    step = partial(net, tokens, cache=cache)
    with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
        if cuda_graphs.is_enabled(tokens.device):
            return cuda_graphs.run_and_record(step, tokens.device)
        return step(), step


def _compiled_twin(net: Decoder) -> Decoder:
    """A model on the same weights, so that the caller's own stays uncompiled."""
    shared = {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}
    twin = copy.deepcopy(net, shared)
    _compile_layers(twin)
    return twin


def _compile_layers(module: nn.Module) -> None:
    if isinstance(module, Block | nn.Linear):
        vars(module)["forward"] = torch.compile(module.forward, fullgraph=True, dynamic=False, options=_OPTIONS)
    else:
        for child in module.children():
            _compile_layers(child)
