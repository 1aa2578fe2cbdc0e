"""Collectives. Each rank's loss counts, so a tensor's gradient is the sum over all the ranks that received it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(x: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Send each rank its rows of `x`. `sent` and `received` count them by rank; by default they are equal."""
    return _AllToAll.apply(x, group, sent, received)


def all_gather(x: Tensor, group: Any) -> Tensor:
    """Every rank's `x`, stacked."""
    return _AllGather.apply(x, group)


def all_gather_objects(value: Any, group: Any = None) -> list[Any]:
    """Every rank's `value`, which may be any object."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.reverse_arguments = group, received, sent
        y = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(y, x.contiguous(), received, sent, group)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(gradient, *ctx.reverse_arguments), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        y = x.new_empty(group.size(), *x.shape)
        dist.all_gather(list(y), x.contiguous(), group)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group).sum(0), None
