"""What training takes from a model: initial weights, gradients, added losses, and totals for buffers."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from zoo.checks.cases import TOTAL_STEPS, Breach, Case, Note, Skip
from zoo.checks.noisy_model import NoisyModel
from zoo.checks.state import buffers_changed_by_forward
from zoo.checks.tolerance import beyond_rounding
from zoo.components.roles import Block, description_of
from zoo.components.terms import AuxOutputs, Totals, collect
from zoo.errors import ZooError
from zoo.models.build import build
from zoo.models.gpt import GPT
from zoo.models.init import is_standard_normal, kept_parameters

Gradients = dict[str, Tensor | None]


def cleared_biases(noisy: NoisyModel, case: Case) -> None:
    """A bias whose values are all the same was set on purpose, as that of a forget gate often is."""
    net = noisy.original
    with suppress(ZooError):  # a model with no description fails the check of its rebuild
        description = description_of(net)
        if description["init_args"].get("init") != "gpt2":
            raise Skip("its init is not gpt2")
        untouched = build(description | {"init_args": description["init_args"] | {"init": "torch"}})
        cleared = {name for name, weight in net.named_parameters() if weight.dim() == 1 and not weight.any()}
        for name, own in untouched.named_parameters():
            if name in cleared and len(own) > 1 and own.any() and (own == own[0]).all():
                raise Note(f"init: gpt2 clears {name}, which its part set to {own[0]:g}. Name it in keeps_init")


def unscaled_tables(noisy: NoisyModel, case: Case) -> None:
    """A GPT scales each `nn.Embedding` itself, but leaves a bare parameter as its part drew it."""
    net = noisy.original
    if not isinstance(net, GPT):
        raise Skip(f"{type(net).__name__} is no GPT, so it draws its own weights")
    scale, kept = net.embedding.weight.detach().std(), kept_parameters(net)
    for name, weight in net.named_parameters():
        if scale < 0.25 and weight.dim() > 1 and weight not in kept and is_standard_normal(weight):
            raise Note(
                f"{name} starts at a standard deviation of 1, beside {scale:.2g} for the token embeddings. "
                "Scale it, or name it in keeps_init"
            )


def _gradients(noisy: NoisyModel, case: Case, recompute: bool = False) -> Gradients:
    net, tokens = noisy.net(case.precision), noisy.tokens(case)
    trained = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    with noisy.running(case, seed=case.draw) as model, collect() as terms:
        if recompute:
            net.activation_checkpointing = True  # type: ignore[assignment]
        loss = model(tokens, targets=tokens.roll(-1, 1)) + sum(terms.losses.values())
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True) if trained else ()
    return dict(zip(trained, gradients, strict=True))


def finite_gradients(noisy: NoisyModel, case: Case) -> None:
    for name, gradient in _gradients(noisy, case).items():
        if gradient is not None and not gradient.isfinite().all():
            raise Breach(f"{name} gets a non-finite gradient")


def unused_weights(noisy: NoisyModel, case: Case) -> None:
    unused = {name for name, gradient in _gradients(noisy, case).items() if gradient is None}
    if not unused:
        return
    dead = unused - _idle(noisy.net(), unused)
    # A part may skip a branch at random, or in one phase of the run.
    for draw, step in enumerate([None] * 6 + [0, TOTAL_STEPS - 1], 1):
        if dead:
            gradients = _gradients(noisy, replace(case, draw=draw, step=step))
            dead = {name for name in dead if gradients[name] is None}
    if dead:
        raise Breach(f"{min(dead)} gets no gradient")
    raise Note(
        f"{min(unused)} gets no gradient in some steps, which fails on several devices. "
        "Stack the experts in one parameter, or call the idle ones on no tokens"
    )


def _idle(net: nn.Module, unused: set[str]) -> set[str]:
    """The weights of idle experts: members of a list or dict that get no gradient at all, while others get some."""
    idle: set[str] = set()
    for path, group in net.named_modules():
        if isinstance(group, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            if any(isinstance(member, Block) for member in group.children()):
                continue
            members: dict[str, set[str]] = {}
            for name, _ in group.named_parameters():
                members.setdefault(name.partition(".")[0], set()).add(f"{path}.{name}")
            resting = [names for names in members.values() if names <= unused]
            idle = idle.union(*resting) if len(resting) < len(members) else idle
    return idle


@beyond_rounding
def checkpointing(noisy: NoisyModel, case: Case) -> None:
    if not hasattr(noisy.original, "activation_checkpointing"):
        raise Skip(f"{type(noisy.original).__name__} has no activation_checkpointing")
    if not noisy.original.activation_checkpointing and buffers_changed_by_forward(noisy, case):
        raise Skip("a buffer changes in forward, as the check of state says")
    if not noisy.repeats:
        raise Breach("a block that is computed again in the backward pass would not repeat its first result")
    wanted, got = _gradients(noisy, case), _gradients(noisy, case, recompute=True)
    sizes = {name: gradient.norm() for name, gradient in wanted.items() if gradient is not None}
    floor = 1e-3 * max(sizes.values(), default=0)  # a gradient that should be zero is all rounding
    for name, size in sizes.items():
        plain, again = wanted[name], got[name]
        if again is None or (again - plain).norm() > 1e-3 * max(size, floor):  # type: ignore[operator]
            raise Breach(f"{name} gets another gradient when its block is computed again in the backward pass")


def _terms(noisy: NoisyModel, case: Case, rows: slice = slice(None), seed: int = 0) -> AuxOutputs:
    tokens = noisy.tokens(case)[rows]
    with noisy.running(case, seed) as model, collect() as terms:
        model(tokens, targets=tokens.roll(-1, 1))
    return terms


def usable_terms(noisy: NoisyModel, case: Case) -> None:
    terms, net = _terms(noisy, case), noisy.net(case.precision)
    is_all_trained = all(weight.requires_grad for weight in net.parameters())
    for name, value in terms.losses.items():
        if not value.isfinite():
            raise Breach(f"the added loss {name!r} is {value.item()}")
        if is_all_trained and value != 0 and not value.requires_grad:
            raise Breach(f"the added loss {name!r} has no gradient, so it trains nothing")
    with noisy.running(case, changes_weights=bool(terms.totals)), torch.no_grad():
        for part, total in terms.totals.items():
            part.update_buffers(total)
            if not total.isfinite().all() or any(held.isnan().any() for held in (*part.buffers(), *part.parameters())):
                raise Breach(f"what {type(part).__name__} accumulates, or a tensor that it updates, is not finite")


@beyond_rounding
def split_terms(noisy: NoisyModel, case: Case) -> None:
    """One row and two rows, as micro-batches, must add up to what the three give together."""
    case = replace(case, fixed_noise=0)
    whole = _terms(noisy, case)
    if not (whole.losses or whole.totals) or noisy.has_own_noise:
        return
    one, two = _terms(noisy, case, slice(1)), _terms(noisy, case, slice(1, 3))
    for name, value in whole.losses.items():
        split = (one.losses.get(name, 0) + 2 * two.losses.get(name, 0)) / 3
        if not _close(split, value) and _close(_terms(noisy, case, seed=1).losses.get(name, 0), value):
            raise Breach(
                f"the added loss {name!r} is {value.item():.4g}, but {split:.4g} when the batch is split. "
                "Compute it for each row alone"
            )
    for part, total in whole.totals.items():
        split = Totals(one, two).values.get(part, 0)
        if not _close(split, total) and _close(_terms(noisy, case, seed=1).totals.get(part, 0), total):
            raise Breach(
                f"what {type(part).__name__} accumulates changes when the batch is split. "
                'Make it a sum over the rows, or a maximum with reduce="max"'
            )


def _close(got: Tensor | float, wanted: Tensor) -> bool:
    return bool((got - wanted).abs().max() <= 1e-4 * wanted.abs().max() + 1e-9)
