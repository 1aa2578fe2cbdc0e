"""A text gives the same logits however it is laid out: padded, packed among others, or fed in pieces."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo.components.cache import KVCache
from zoo.lab.checks.probe import Breach, Case, Probe, first
from zoo.lab.checks.rounding import beyond_rounding, mismatches


@beyond_rounding
def padding(probe: Probe, case: Case) -> None:
    for side, real in (("left", case.real()), ("right", case.real().flip(1))):
        tokens, wanted = _padded(probe, case, real)
        got = probe.logits(case, tokens, attention_mask=real)
        if found := first(mismatches(got.where(real[..., None], wanted), wanted, case)):
            row, position = found[0], int(real[found[0], : found[1]].sum())
            raise Breach(f"position {position} changed when {(~real[row]).sum()} tokens of padding were on the {side}")
    tokens = tokens[:, :5]
    if not probe.logits(case, tokens, attention_mask=torch.zeros_like(tokens).bool()).isfinite().all():
        raise Breach("a row of padding alone gave non-finite logits")


@beyond_rounding
def documents(probe: Probe, case: Case) -> None:
    numbers = case.documents()
    positions = torch.arange(case.length) - torch.searchsorted(numbers, numbers)
    tokens, wanted = _laid_out(probe, case, positions)
    if found := first(mismatches(probe.logits(case, tokens), wanted, case)):
        raise Breach(f"position {positions[found]} of a document changed when it was packed with others")


@beyond_rounding
def cache(probe: Probe, case: Case) -> None:
    got = _in_pieces(probe, case, probe.tokens(case), (5, 6, 10, 12, case.length - 2, case.length - 1))
    if found := first(mismatches(got, probe.baseline(case), case)):
        raise Breach(f"position {found[1]} changed when the tokens before it came from the cache")


@beyond_rounding
def padded_cache(probe: Probe, case: Case) -> None:
    """Prompts of several lengths, as in generation, but with padding after them too. The rest has no mask."""
    real, prompt = case.real(), max(case.length * 3 // 4, 1)
    real[:, prompt:] = True
    real[:: 2 if case.ragged else 1, prompt - 1] = False
    tokens, wanted = _padded(probe, case, real)
    got = _in_pieces(probe, case, tokens, (prompt,), real[:, :prompt])
    if found := first(mismatches(got.where(real[..., None], wanted), wanted, case)):
        raise Breach(f"position {found[1]} changed when the tokens before it came from a cache with padding in it")


def _in_pieces(probe: Probe, case: Case, tokens: Tensor, cuts: tuple[int, ...], real: Tensor | None = None) -> Tensor:
    """The logits through a cache. `real` is the mask of the first piece."""
    start, *rest = tokens.tensor_split(sorted({cut for cut in cuts if 0 < cut < case.length}), 1)
    kept = KVCache(case.length)
    mask: dict[str, Any] = {} if real is None else {"attention_mask": real}
    logits = [probe.logits(case, start, cache=kept, **mask)]
    return torch.cat(logits + [probe.logits(case, piece, cache=kept) for piece in rest], 1)


def _padded(probe: Probe, case: Case, real: Tensor) -> tuple[Tensor, Tensor]:
    tokens, wanted = _laid_out(probe, case, (real.cumsum(1) - 1).clamp(min=0))
    return tokens.masked_fill(~real, probe.filler), wanted


def _laid_out(probe: Probe, case: Case, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's text with its tokens taken from `positions`, (B, T), and the logits that they have in that text."""
    plain = replace(case, length=int(positions.max()) + 1, packed=False)
    rows = torch.arange(case.rows)[:, None]
    return probe.tokens(plain)[rows, positions], probe.baseline(plain)[rows, positions]
