"""What a model carries from call to call, and whether a checkpoint holds all of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from zoo.checks.cases import SHORT, TOTAL_STEPS, Breach, Case, Note, Skip
from zoo.checks.hosting import Host
from zoo.checks.noisy_model import EXACT, NoisyModel, begin_steps, differs, first_place, sampled_logits
from zoo.checks.snapshot import changed_since, held_values
from zoo.components.cache import KVCache
from zoo.components.roles import accepts, description_of
from zoo.components.terms import Totals, collect
from zoo.models.build import build_with_weights
from zoo.seeding import seed_generators


def between_evaluations(noisy: NoisyModel, case: Case) -> None:
    net, wanted, other = noisy.net(), noisy.baseline(case), noisy.tokens(replace(case, draw=1))
    before, has_cache = held_values(net), accepts(net, "cache") and getattr(net, "causal", True)
    for earlier in (other, other[:1, : case.length // 2 + 1]):
        with noisy.running(case) as model:
            model(earlier, **{"cache": KVCache(case.length)} if len(earlier) == 1 and has_cache else {})
            changed = changed_since(before, net)
            seed_generators(case.length)
            got = sampled_logits(model(noisy.tokens(case)))
        if differs(got, wanted, EXACT).any():
            culprit = f", and {changed[0]} does" if changed else ""
            raise Breach(f"in evaluation the logits change with the call before{culprit}")


def stale_weights(noisy: NoisyModel, case: Case) -> None:
    """A validation, a step, and another validation, which must not use anything derived from the former weights."""
    net, tokens, results = noisy.net(), noisy.tokens(case), []
    for has_validated in (False, True):
        with noisy.running(case, changes_weights=True) as model:
            if has_validated:
                _scale_weights(net, 0.5)
                model(tokens)
                _scale_weights(net, 2.0)
            seed_generators(0)
            _step(net.train(), model, tokens)
            net.eval()
            results.append(sampled_logits(model(tokens)))
    if differs(results[1], results[0], EXACT).any() and noisy.repeats:
        raise Breach("after a training step, the logits still depend on the weights at the evaluation before it")


@torch.no_grad()
def _scale_weights(net: nn.Module, factor: float) -> None:
    for weight in net.parameters():
        if weight.requires_grad:
            weight.mul_(factor)


def buffers_changed_by_forward(noisy: NoisyModel, case: Case) -> list[str]:
    """The names of the entries of the state dict that a call changes."""
    net = noisy.net(case.precision)
    saved = net.state_dict().keys()
    before = held_values(net)
    if not saved & before.keys():
        return []
    with noisy.running(case) as model:
        model(noisy.tokens(case))
        return [name for name in changed_since(before, net) if name in saved]


def in_training(noisy: NoisyModel, case: Case) -> None:
    if changed := buffers_changed_by_forward(noisy, case):
        raise Note(
            f"{changed[0]} changes in forward, so micro-batches, several devices or activation checkpointing give "
            "another run. Use context.accumulate and update_buffers"
        )


def randomness(noisy: NoisyModel, case: Case) -> None:
    if differs(noisy.logits(case, noisy.tokens(case), seed=1), noisy.baseline(case), EXACT).any():
        raise Breach("in evaluation the logits are random, as when dropout ignores self.training")
    if noisy.has_own_noise:
        raise Note(
            "training draws random numbers that the run's seed does not reach, as from a generator of the part's own, "
            "so a resumed run differs from an unbroken one. Use torch's default generator"
        )


def rebuild(noisy: NoisyModel, case: Case) -> None:
    if isinstance(noisy.original, Host):
        raise Skip("zoo does not build this model from a description")
    net, tokens, is_seeded = noisy.net(), noisy.tokens(case), not noisy.has_own_noise
    with noisy.running(replace(case, training=True), changes_weights=True) as model:
        start = held_values(net)
        _step(net, model, tokens[:, :SHORT])
        has_learned, unsaved = bool(changed_since(start, net)), []
        if has_learned:  # a table that is merely filled at the first call does not change at the second
            before, saved = held_values(net), net.state_dict().keys()
            _step(net, model, noisy.tokens(replace(case, draw=1))[:, :SHORT])
            unsaved = [name for name in changed_since(before, net) if name not in saved]
        for name in unsaved:
            _disturb(net, name)
        seed_generators(20_261)
        rebuilt = build_with_weights(description_of(net), net.state_dict())
        for each in (rebuilt, net):
            begin_steps(each, 0, TOTAL_STEPS // 2)
        for training in (False, True) if has_learned and is_seeded else (False,):
            got, wanted = (_logits(each.train(training), tokens) for each in (rebuilt, net))
            if not (found := first_place(differs(got, wanted, EXACT))):
                continue
            if unsaved:
                raise Breach(f"{unsaved[0]} changes in training, but is not saved. Make it a persistent buffer")
            raise Breach(
                f"position {found[1]} differs after a rebuild: some state is neither an option nor in state_dict"
            )


def unsaved_step(noisy: NoisyModel, case: Case) -> None:
    """Nothing calls `begin_step` on a model that was loaded to generate."""
    if not noisy.follows_steps:
        return
    with suppress(Exception):  # as from an attribute that only begin_step sets
        loaded = build_with_weights(description_of(noisy.net()), noisy.net().state_dict()).eval()
        if not differs(_logits(loaded, noisy.tokens(case)), noisy.baseline(case), EXACT).any():
            return
    raise Note(
        "in evaluation the logits depend on what begin_step sets, which is not saved, so a loaded model differs from "
        "the trained one. Keep it in a persistent buffer"
    )


def _step(net: nn.Module, model: Callable[..., Tensor], tokens: Tensor) -> None:
    """All that a training step changes, but for the optimizer's update."""
    with torch.enable_grad(), collect() as terms:
        model(tokens)
    Totals(terms).update_buffers()


def _disturb(net: nn.Module, name: str) -> None:
    """Move a value as far as many steps might, to see whether it matters."""
    path, _, attribute = name.rpartition(".")
    module = net.get_submodule(path)
    value = getattr(module, attribute)
    if isinstance(value, Tensor) and value.is_floating_point():
        setattr(module, attribute, value.detach() + torch.rand_like(value))
    elif (value.dtype is torch.int64 and not value.dim()) if isinstance(value, Tensor) else type(value) is int:
        setattr(module, attribute, value + 1000)  # a count of steps


def _logits(net: nn.Module, tokens: Tensor) -> Tensor:
    seed_generators(0)
    with torch.set_grad_enabled(net.training):
        return sampled_logits(net(tokens.clone()))
