"""Low-rank updates under the names that transformers gives a model's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.io.families.family import Family
from zoo.io.families.table import Either, Interleaved, Table, View, flatten
from zoo.models.lora import add_product

PREFIX = "base_model.model."  # of every name in an adapter's file
HEAD = "lm_head.weight"


class Factors(NamedTuple):
    """The update `scale * B @ A` of a weight (out, in), or of each in a stack (experts, out, in)."""

    A: Tensor
    B: Tensor
    scale: float

    @classmethod
    def summed(cls, updates: Sequence["Factors"], scale: float) -> "Factors":
        """One update that equals the sum of several. Its rank is the sum of theirs."""
        B = torch.cat([one.B * (one.scale / scale) for one in updates], dim=-1)
        return cls(torch.cat([one.A for one in updates], dim=-2), B, scale)

    def flattened(self) -> "Factors":
        """A stack as peft stores it, in two matrices. A's rows go expert by expert, and B's columns rank by rank."""
        if self.A.dim() == 2:
            return self
        return Factors(self.A.flatten(0, 1), self.B.permute(1, 2, 0).flatten(1), self.scale)

    def unflattened(self, n_experts: int) -> "Factors":
        B = self.B.unflatten(1, (-1, n_experts)).permute(2, 0, 1)
        return Factors(self.A.unflatten(0, (n_experts, -1)), B, self.scale)

    def add_to(self, view: View) -> None:
        """`view` is (out, in). If it is made of several of our weights, each gets its own rows of B."""
        if isinstance(view, Tensor):
            add_product(view, *self)
            return
        shares = [self.B.new_empty(*part.shape[:-1], self.B.size(-1)) for part in view.parts]
        replace(view, parts=shares).copy_(self.B)
        for part, B in zip(view.parts, shares, strict=True):
            add_product(part, self.A, B, self.scale)


def views_in_transformers(net: Any, family: Family) -> dict[str, View]:
    """Views of every weight, by its name in a loaded model, without the family's prefix. peft goes by these names."""
    return flatten(_last_layouts(family.table(net)), {}) | {HEAD: net.head.weight}


def _last_layouts(table: Table) -> Table:
    """Of several layouts, the first is that of published files, and the last that of transformers' modules."""
    if isinstance(table, Either):
        return _last_layouts(table.layouts[-1])
    if isinstance(table, Mapping):
        return {name: _last_layouts(inner) for name, inner in table.items()}
    return list(map(_last_layouts, table)) if isinstance(table, Sequence) else table


def as_out_in(view: View) -> View:
    """Our matrices are all (out, in). Transpose a view that they hold as (in, out), as GPT-2 does."""
    if (view if isinstance(view, Tensor) else view.parts[0]).stride(-1) == 1:
        return view
    if isinstance(view, Tensor):
        return view.mT
    return Interleaved([part.mT for part in view.parts], view.groups, dim=len(view.shape) - 2)
