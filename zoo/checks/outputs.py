"""What a single call takes and gives: shapes, inputs, the loss, and half precision."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.batch import IGNORE
from zoo.checks.cases import Breach, Case
from zoo.checks.noisy_model import NoisyModel
from zoo.checks.tolerance import FAR_OFF, error_of_half
from zoo.components.context import Context
from zoo.components.roles import Attention, Block, FeedForward, Norm
from zoo.registry import Part


def shapes(noisy: NoisyModel, case: Case) -> None:
    def look(part: nn.Module, args: tuple[Any, ...], y: Any) -> None:
        name = type(part).__name__
        if not isinstance(y, Tensor):
            raise Breach(f"{name} returned a {type(y).__name__}, not a tensor")
        for x in args[:1]:
            if y.shape != x.shape or y.dtype != x.dtype:
                raise Breach(f"{name} turned {tuple(x.shape)} {x.dtype} into {tuple(y.shape)} {y.dtype}")

    tokens = noisy.tokens(case)
    smaller = [] if case.training else [tokens[:1, :1], tokens[:2, :5]]
    with ExitStack() as hooks:
        for part in noisy.net().modules():
            if isinstance(part, Block | Attention | FeedForward | Norm):
                hooks.enter_context(part.register_forward_hook(look))
        for batch in (tokens, *smaller):
            with noisy.running(case) as model:
                logits = model(batch)
            if logits.dim() != 3 or logits.shape[:2] != batch.shape or logits.dtype != torch.float32:
                raise Breach(f"{tuple(batch.shape)} tokens gave {tuple(logits.shape)} {logits.dtype} logits")
            if not logits.isfinite().all():
                raise Breach(f"{tuple(batch.shape)} tokens gave non-finite logits")


def finite(noisy: NoisyModel, case: Case) -> None:
    if not noisy.baseline(case).isfinite().all():
        raise Breach("the logits are not finite")


def inputs(noisy: NoisyModel, case: Case) -> None:
    calls: list[dict[str, tuple[Tensor, Tensor]]] = []  # for each part that is running: its tensors, and copies

    def before(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given: dict[str, Tensor] = {}
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                given.setdefault("its input", value)
            elif isinstance(value, Context):
                tensors = {name: shared for name, shared in value.shared.items() if isinstance(shared, Tensor)}
                given |= {f"context.shared[{name!r}]": shared for name, shared in tensors.items()}
                given["context.positions"] = value.positions
        calls.append({name: (tensor, tensor.detach().clone()) for name, tensor in given.items()})

    def after(part: nn.Module, args: tuple[Any, ...], y: Any) -> None:
        for name, (tensor, was) in calls.pop().items():
            if not torch.equal(tensor, was) and not was.isnan().any():
                raise Breach(f"{type(part).__name__} changed {name} in place")

    with ExitStack() as hooks:
        for part in noisy.net().modules():
            if isinstance(part, Part):
                hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(after))
        noisy.logits(case, noisy.tokens(case))


def loss(noisy: NoisyModel, case: Case) -> None:
    tokens = noisy.tokens(case)
    targets = tokens.roll(-1, 1)
    targets[0, case.length // 2 + 1 :] = IGNORE  # so that the rows have different numbers of targets
    with noisy.running(case) as model:
        got = model(tokens, targets=targets)
    with noisy.running(case) as model:
        wanted = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    if got.dim() or not torch.isclose(got, wanted, rtol=1e-3):
        raise Breach(f"in evaluation the loss is {got.mean():.4f}, but the logits' mean cross-entropy is {wanted:.4f}")


def half_precision(noisy: NoisyModel, case: Case) -> None:
    if case.training:  # half precision need not draw the same random numbers
        case = replace(case, fixed_noise=0)
    finite(noisy, case)
    if case.training and noisy.has_own_noise:
        return
    error, depth = error_of_half(noisy, case), sum(isinstance(module, Block) for module in noisy.net().modules())
    if error > FAR_OFF and depth > 2:  # the noise makes a deep model chaotic, so that any rounding grows this large
        error = error_of_half(noisy.gentle, case)
    if error > FAR_OFF:
        raise Breach(f"the logits are {error:.0%} off those in fp32")
