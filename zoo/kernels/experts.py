"""Running each token through its experts: one expert at a time, in grouped products, or token by token in decoding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.collectives import all_to_all
from zoo.kernels.linear import FAST_CPU, fused_matvec, linear
from zoo.kernels.recompute import read_once
from zoo.kernels.tracing import autocast_dtype, cuda_capability, eager_on_cpu, is_exporting, planned_device


class Stack(NamedTuple):
    """One linear layer of every expert."""

    weight: Tensor  # (experts, out, in)
    bias: Tensor | None  # (experts, out)


class Routes(NamedTuple):
    """Every pair of a token and one of its experts, sorted by expert."""

    experts: Tensor  # (pairs,)
    tokens: Tensor  # (pairs,)
    weights: Tensor  # (pairs, 1)
    ends: Tensor  # (experts,): where each expert's pairs end
    sizes: list[int] | None = None  # each expert's number of pairs, if the host knows them already


class Experts(NamedTuple):
    """Each expert computes `down(activate(gate(x), up(x)))` or, without a gate, `down(activate(up(x)))`."""

    stacks: Sequence[Stack]  # in that order: gate, up, down
    activate: Callable[..., Tensor]

    def compute(self, rows: Tensor, project: Callable[[Tensor, Stack], Tensor]) -> Tensor:
        """That formula, where `project` takes each row through its own expert's layer."""
        *first, down = self.stacks
        return project(self.activate(*(project(rows, stack) for stack in first)), down)


def sort_routes(weights: Tensor, chosen: Tensor, n_experts: int) -> Routes:
    """From a router's weights and choices, both (tokens, top_k)."""
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(n_experts, device=chosen.device), right=True, out_int32=True)
    weights = weights.flatten().to(torch.promote_types(weights.dtype, torch.float32))
    return Routes(experts, order // chosen.size(1), weights[order, None], ends)


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, experts: Experts) -> Tensor:
    """For each token of `x`, (B, T, d), the weighted sum of its experts' outputs: (B x T, d), in fp32 at least."""
    weight = experts.stacks[-1].weight
    is_decoding = torch.compiler.is_compiling() and x.size(1) == 1 and not (torch.is_grad_enabled() or is_exporting())
    rows, weights, chosen = x.flatten(0, 1), weights.flatten(0, 1), chosen.flatten(0, 1)
    if is_decoding and not (_shares_experts(chosen, weight) and _suits_grouped_mm(rows, weight)):
        return decode_experts(rows, weights, chosen, experts)
    return run_experts(rows, sort_routes(weights, chosen, len(weight)), experts)


def run_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """`mix_experts` for `x` as (tokens, d_model), and with its routes sorted."""
    if x.is_meta or planned_device(x):
        return _evenly_loaded(x, routes, experts)
    run = grouped_experts if _suits_grouped_mm(x, experts.stacks[-1].weight) else looped_experts
    return run(x, routes, experts)


def run_spread_experts(x: Tensor, routes: Routes, experts: Experts, group: Any) -> Tensor:
    """`run_experts`, where each rank of a group has its own tokens and an equal range of the experts."""
    n_ranks, n_pairs = group.size(), len(routes.tokens)
    outgoing = routes.ends.diff(prepend=routes.ends.new_zeros(1)).view(n_ranks, -1)  # pairs, (rank, its expert)
    incoming, n_own = all_to_all(outgoing, group), outgoing.size(1)
    if planned_device(x):  # memory is counted as if the load were even
        sent = received = sizes = [(n_pairs + rank) // n_ranks for rank in range(n_ranks)]
    else:  # the layer's one wait for the device
        counts = torch.tensor(read_once(torch.cat([outgoing, incoming]).flatten())).view(2, n_ranks, n_own)
        sent, received = counts.sum(2).tolist()
        sizes = counts[1].sum(0).tolist()

    rows = all_to_all(x.index_select(0, routes.tokens).to(autocast_dtype(x)), group, sent, received)
    chosen = torch.arange(n_own, device=x.device).repeat(n_ranks)
    chosen = chosen.repeat_interleave(incoming.flatten(), output_size=len(rows))[:, None]
    own_routes = sort_routes(torch.ones_like(chosen), chosen, n_own)._replace(sizes=sizes)
    rows = all_to_all(run_experts(rows, own_routes, experts).to(rows.dtype), group, received, sent)
    return routes.weights.new_zeros(x.shape).index_add_(0, routes.tokens, rows * routes.weights)


def looped_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """The plain path: one expert after another."""
    sizes = routes.sizes or read_once(routes.ends.diff(prepend=routes.ends.new_zeros(1)))
    used = list(range(len(sizes)))
    if not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        used = [expert for expert in used if sizes[expert]]  # in decoding, a few of hundreds
        sizes = [sizes[expert] for expert in used]
    groups = (part.split(sizes) for part in (x.index_select(0, routes.tokens), routes.tokens, routes.weights))
    layers = (_unstack(stack, used) for stack in experts.stacks)

    y = routes.weights.new_zeros(x.shape)
    for rows, tokens, weights, *first, down in zip(*groups, *layers, strict=True):
        hidden = experts.activate(*(linear(rows, *layer) for layer in first))
        y.index_add_(0, tokens, linear(hidden, *down) * weights)
    return y


def grouped_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """`looped_experts` in grouped products. The host never learns the groups' sizes, so it need not wait for a GPU."""
    is_idle, dtype = routes.ends.diff(prepend=routes.ends.new_zeros(1)) == 0, autocast_dtype(x)

    def grouped_linear(rows: Tensor, stack: Stack) -> Tensor:
        weight = _ZeroIdleGradients.apply(stack.weight.to(dtype), is_idle)
        y = F.grouped_mm(rows.to(dtype), weight.mT, offs=routes.ends)
        return y if stack.bias is None else y + stack.bias.index_select(0, routes.experts).to(y.dtype)

    rows = experts.compute(x.index_select(0, routes.tokens).to(dtype), grouped_linear)
    return routes.weights.new_zeros(x.shape).index_add_(0, routes.tokens, rows * routes.weights)


def decode_experts(x: Tensor, weights: Tensor, chosen: Tensor, experts: Experts) -> Tensor:
    """For a compiled step of decoding. No shape depends on the routing, and only the chosen experts are read.

    `x` is (tokens, d_model). The router's `weights` and `chosen` are (tokens, top_k).
    """

    def chosen_linear(rows: Tensor, stack: Stack) -> Tensor:
        product = _product_by_expert if x.is_cpu and _shares_experts(chosen, stack.weight) else fused_matvec
        y = product(rows, stack.weight, chosen)
        return (y if stack.bias is None else y + stack.bias[chosen]).to(x.dtype)

    rows = experts.compute(x[:, None].expand(*chosen.shape, -1), chosen_linear)
    return (rows * weights[..., None].to(torch.promote_types(weights.dtype, torch.float32))).sum(1)


def _shares_experts(chosen: Tensor, weight: Tensor) -> bool:
    """Whether so many tokens choose the same experts that it pays to read each expert once for all of them."""
    return chosen.numel() > 2 * len(weight)


@torch.library.custom_op("zoo::product_by_expert", mutates_args=())
def _product_by_expert(rows: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """`fused_matvec(rows, weight, chosen)` in a loop. As an operator it stays uncompiled, and so may read `chosen`."""
    experts, order = chosen.flatten().sort()
    used, sizes = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
    groups = rows.flatten(0, 1)[order].split(sizes)
    products = torch.cat([linear(group, weight[expert]) for expert, group in zip(used, groups, strict=True)])
    return products[order.argsort()].unflatten(0, chosen.shape).to(rows.dtype)


@_product_by_expert.register_fake
def _(rows: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    return rows.new_empty(*chosen.shape, weight.size(1))


class _ZeroIdleGradients(torch.autograd.Function):
    """On Blackwell, `grouped_mm` leaves the gradient of an empty group unwritten (pytorch/pytorch#172439)."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, is_idle: Tensor) -> Tensor:
        ctx.save_for_backward(is_idle)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (is_idle,) = ctx.saved_tensors
        return torch.where(is_idle[:, None, None], 0, gradient), None


def _evenly_loaded(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """For tensors without values, with which memory is counted: as if every expert got as many tokens."""

    def each_linear(rows: Tensor, stack: Stack) -> Tensor:
        return rows @ stack.weight.mT + (0 if stack.bias is None else stack.bias[:, None])

    n_experts, n_pairs = len(routes.ends), len(routes.tokens)
    rows = x.index_select(0, F.pad(routes.tokens, (0, -n_pairs % n_experts))).unflatten(0, (n_experts, -1))
    rows = experts.compute(rows, each_linear)
    return routes.weights.new_zeros(x.shape).index_add_(0, routes.tokens, rows.flatten(0, 1)[:n_pairs] * routes.weights)


def _unstack(stack: Stack, experts: list[int]) -> list[tuple[Tensor, Tensor | None]]:
    """These experts' weights and biases."""

    def pick(stacked: Tensor) -> list[Tensor]:
        # The gradient of one index is as large as the whole stack, so training unbinds it in one go.
        return list(stacked.unbind()) if len(experts) == len(stacked) else [stacked[expert] for expert in experts]

    biases = [None] * len(experts) if stack.bias is None else pick(stack.bias)
    return list(zip(pick(stack.weight), biases, strict=True))


def _suits_grouped_mm(x: Tensor, weight: Tensor) -> bool:
    if weight.size(1) % 8 or weight.size(2) % 8:  # its rows must be a multiple of 16 bytes long
        return False
    if x.is_cuda:  # Hopper and Blackwell have a kernel. Elsewhere each product is a loop that waits for the device.
        return cuda_capability(x.device) in (9, 10) and autocast_dtype(x) is torch.bfloat16 and len(weight) < 1024
    # On a CPU it only saves copies. That is worth less than skipping idle experts, or than `linear`'s own kernels.
    return not FAST_CPU and eager_on_cpu(x, weight) and len(x) >= 4 * len(weight)
