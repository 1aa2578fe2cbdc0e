"""The noisy copy of a model that the checks call, and how they compare its logits."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checks.cases import MEDIUM, SHORT, TOTAL_STEPS, Case, Precision
from zoo.checks.noise import FixedNoise, dropout_rates_at_zero, perturb_weights
from zoo.checks.snapshot import StateSnapshot, keeping_weights
from zoo.components.roles import Block, Decoder, step_listeners
from zoo.components.terms import collect
from zoo.deferred import materialise
from zoo.errors import ZooError, locate
from zoo.models.lora import adapters, merge_adapters
from zoo.seeding import seed_generators

EXACT, ROUNDING = 1e-5, 2e-4  # tolerances, relative to the largest logit: for the same sums, and for reordered ones
_TOKEN_IDS = 256  # the most that are fed in, and whose logits are compared


class NoisyModel:
    """Calls a noisy copy of a model, each time with the same buffers, attributes and random numbers.

    Args:
        net: The model, which is not changed.
        longest: The length up to which the noise must leave the model in working order.
        gently: Whether to use the least noise from the start.
    """

    def __init__(self, net: Decoder, longest: int, gently: bool = False) -> None:
        self.original = net
        self.filler = min(getattr(net, "vocab_size", 64), _TOKEN_IDS) - 1  # a token that `tokens` never holds
        # Noise can push a weight out of its range, as a decay above 1. So try ever less of it.
        for roughly in [()] if gently else [(nn.Module,), (nn.Linear, nn.Embedding), ()]:
            self._copies = {"fp32": noisy_copy(net, roughly)}
            self._baselines: dict[Case, Tensor] = {}
            if self._works(Case(longest, rows=3 if longest <= MEDIUM else 1)):
                break
        self._has_unused_dropout = bool(dropout_rates_at_zero(self.net()))
        self.follows_steps = bool(step_listeners(net))

    @cached_property
    def gentle(self) -> "NoisyModel":
        """The same model with hardly any noise."""
        return NoisyModel(self.original, self._short.length, gently=True)

    def net(self, precision: Precision = "fp32") -> Decoder:
        return self._copy(precision)[0]

    def tokens(self, case: Case) -> Tensor:
        generator = torch.Generator().manual_seed(case.draw)
        return torch.randint(max(self.filler, 1), (case.rows, case.length), generator=generator)

    @contextmanager
    def running(self, case: Case, seed: int = 0, changes_weights: bool = False) -> Iterator[Callable[..., Tensor]]:
        """The model as a function, under the case's conditions. Its state is put back when the block ends."""
        net, snapshot = self._copy(case.precision)

        def model(tokens: Tensor, **keywords: Any) -> Tensor:
            if case.packed:
                keywords.setdefault("documents", case.documents()[: len(tokens), : tokens.size(1)])
            noise = nullcontext() if case.fixed_noise is None else FixedNoise(case.fixed_noise)
            with torch.autocast("cpu", torch.bfloat16, case.precision == "autocast"), noise:
                return net(tokens.clone(), **keywords)

        try:
            if case.training:
                net.train()
            for module, name in dropout_rates_at_zero(net) if case.dropout else ():
                setattr(module, name, 0.1)
            with keeping_weights(net) if changes_weights or case.step is not None else nullcontext():
                if case.step is not None:
                    begin_steps(net, case.step)
                seed_generators(seed + case.length)
                with torch.set_grad_enabled(case.training), collect():
                    yield model
        finally:
            snapshot.restore()

    def logits(self, case: Case, tokens: Tensor, seed: int = 0, **keywords: Any) -> Tensor:
        with self.running(case, seed) as model:
            return sampled_logits(model(tokens, **keywords))

    def baseline(self, case: Case) -> Tensor:
        """The logits of the case's own tokens."""
        if case not in self._baselines:
            self._baselines[case] = self.logits(case, self.tokens(case))
        return self._baselines[case]

    def can_run(self, case: Case) -> bool:
        """Whether the case applies. If the model raises in half precision, only the check "bf16" reports that."""
        if (case.dropout and not self._has_unused_dropout) or (case.step is not None and not self.follows_steps):
            return False
        try:
            if case.is_half:
                self.baseline(replace(self._short, training=case.training, precision=case.precision))
        except Exception:
            return False
        return True

    @cached_property
    def repeats(self) -> bool:
        """Whether a training call repeats, once all that can be seeded or put back has been."""
        case = replace(self._short, training=True)
        return not differs(self.logits(case, self.tokens(case)), self.baseline(case), EXACT).any()

    @cached_property
    def has_own_noise(self) -> bool:
        """Whether training draws random numbers that no seed reaches."""
        case, snapshot = replace(self._short, training=True), self._copy("fp32")[1]
        if not snapshot.has_generators:
            return not self.repeats
        with self.running(case) as model:
            before = sampled_logits(model(self.tokens(case)))
            snapshot.restore(generators=False)
            self.net().train()
            seed_generators(case.length)
            return bool(differs(sampled_logits(model(self.tokens(case))), before, EXACT).any())

    @property
    def _short(self) -> Case:
        return Case(min(SHORT, self.original.context_length))

    def _copy(self, precision: Precision) -> tuple[Decoder, StateSnapshot]:
        name = "fp32" if precision == "autocast" else precision
        if name not in self._copies:
            net = copy.deepcopy(self.net()).to(torch.bfloat16 if name == "bf16" else torch.float64)
            self._copies[name] = net, StateSnapshot(net)
        return self._copies[name]

    def _works(self, case: Case) -> bool:
        """Whether the activations stay moderate. An exception is not the noise's doing, and the checks report it."""
        outputs = []
        blocks = [module for module in self.net().modules() if isinstance(module, Block)]
        with ExitStack() as hooks, suppress(Exception):
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(lambda block, args, y: outputs.append(y)))
            return all(values.abs().max() < 1e6 for values in (self.baseline(case), *outputs))
        return True


def noisy_copy(original: Decoder, roughly: tuple[type, ...]) -> tuple[Decoder, StateSnapshot]:
    try:
        net = copy.deepcopy(original).float().cpu().eval()
        materialise(net)
        if any(adapters(net)):  # a net that is rebuilt from its description has none
            merge_adapters(net)
    except (RuntimeError, TypeError) as error:
        raise ZooError(f"The model cannot be checked, since copy.deepcopy fails on it: {error!s:.200}") from None
    if hasattr(net, "activation_checkpointing"):  # one check turns it on
        net.activation_checkpointing = False  # type: ignore[assignment]
    perturb_weights(net, roughly)
    try:
        begin_steps(net, 0, TOTAL_STEPS // 2)
    except Exception as error:
        raise ZooError(f"The model cannot be checked, since begin_step fails.\n{locate(error):.300}") from None
    return net, StateSnapshot(net)


@torch.no_grad()
def begin_steps(net: nn.Module, *steps: int) -> None:
    """Tell each module that has a `begin_step` of these steps in turn, as training does."""
    for step, module in product(steps, step_listeners(net)):
        module.begin_step(step, TOTAL_STEPS)


def sampled_logits(logits: Tensor) -> Tensor:
    """The logits of the first token ids, which are all that the checks compare, in fp32 at least."""
    return logits.detach()[..., :_TOKEN_IDS].to(torch.promote_types(logits.dtype, torch.float32), copy=True)


def differs(got: Tensor, wanted: Tensor, tolerance: float) -> Tensor:
    """Where two (B, T, vocab_size) tensors differ, (B, T). What is not finite always does."""
    return ~((got - wanted).abs() <= tolerance * wanted.nan_to_num(0, 0, 0).abs().max()).all(-1)


def first_place(places: Tensor) -> tuple[int, int] | None:
    """The first (row, position) that is true."""
    return next(((row, position) for row, position in places.nonzero()[:1].tolist()), None)
