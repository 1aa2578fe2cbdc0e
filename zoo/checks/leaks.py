"""Change some tokens, and see whether logits move that must not depend on them."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from zoo.checks.cases import SHORT, Breach, Case, Note
from zoo.checks.noisy_model import EXACT, NoisyModel, differs, first_place
from zoo.checks.tolerance import recurs

_COARSE = 0.02  # of the largest logit: more than rounding gives, even in bf16


def causality(noisy: NoisyModel, case: Case) -> None:
    last = case.length - 1
    if case.length <= SHORT:
        is_plain = not (case.dropout or case.packed or case.is_half) and case.fixed_noise is None
        places = [*range(last, 0, -1)] if is_plain else [last, last // 2 + 1]
    else:  # an odd place lies inside any chunk, and a power of two where chunks end
        places = [last * 15 // 16 | 1, 2 ** (last.bit_length() - 1)]
    for place in dict.fromkeys(place for place in places if 0 < place <= last):
        later = torch.arange(case.length) >= place
        if found := _leak(noisy, case, later, ~later):
            also = "" if place == last else ", with those after it"
            raise Breach(f"position {found[1]} changed when position {place} did{also}")


def rows(noisy: NoisyModel, case: Case) -> None:
    case = replace(case, rows=max(case.rows, 2))
    for row in (0, case.rows - 1):
        changed = torch.arange(case.rows)[:, None] == row
        if found := _leak(noisy, case, changed, ~changed):
            raise Breach(f"row {found[0]} changed when row {row} did")


def between_documents(noisy: NoisyModel, case: Case) -> None:
    documents = case.documents()
    if found := _leak(noisy, case, documents == 0, documents > 0):
        raise Breach(f"position {found[1]} changed when an earlier document did")


def from_padding(noisy: NoisyModel, case: Case) -> None:
    is_token = case.is_token()
    if found := _leak(noisy, case, ~is_token, is_token, attention_mask=is_token):
        raise Breach(f"position {found[1]} changed when the tokens under the padding on the left did")


def _leak(noisy: NoisyModel, case: Case, changed: Tensor, watched: Tensor, **keywords: Any) -> tuple[int, int] | None:
    """The first watched (row, position) that depends on the changed tokens. Both masks broadcast to (B, T)."""

    @cache
    def moved(case: Case, tolerance: float) -> Tensor:
        tokens = noisy.tokens(case)
        before = noisy.logits(case, tokens, **keywords) if keywords else noisy.baseline(case)
        after = noisy.logits(case, tokens.masked_fill(changed, noisy.filler), **keywords)
        return differs(after, before, tolerance) & watched & before.isfinite().all(-1)

    def confirmed(case: Case) -> Tensor:
        """Experts multiply groups of tokens, so in another group a token can round otherwise and change its route."""
        places = moved(case, tolerance)
        if not places.any():
            return places
        if case.is_half:  # only a leak hits the same place whatever the tokens are
            return places & moved(replace(case, draw=1), _COARSE) & moved(replace(case, draw=2), _COARSE)
        if recurs(lambda other: bool(moved(other, EXACT).any()), case):
            return places
        return places & moved(replace(case, draw=1), _COARSE).any()  # a leak on a path that only fp32 takes

    tolerance = _COARSE if case.is_half else EXACT
    if not moved(case, tolerance).any():
        return None
    if case.training and not noisy.repeats:
        raise Note("not checked in training, where the same call gives other logits each time")
    repeatable = [replace(case, fixed_noise=phase) for phase in (0, 1)] if case.training else [case]
    return next(filter(None, (first_place(confirmed(one)) for one in repeatable)), None)
