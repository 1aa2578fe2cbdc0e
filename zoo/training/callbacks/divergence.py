"""Stopping a run before a non-finite loss reaches the weights, and finding the first non-finite tensor."""

import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.optim import Optimizer

from zoo.errors import Diverged
from zoo.kernels.tracing import forced_eager, has_values
from zoo.models.transformer import named_blocks
from zoo.optim.shards import local
from zoo.training.callbacks.recorder import Recorder
from zoo.training.callbacks.seeder import Seeder
from zoo.training.cluster import Ranks
from zoo.training.internals import LeanCallback

Finding = tuple[float, str, str]  # its place in the order of events, the kind of tensor, and a name in the model


class FindDivergence(LeanCallback):
    """Stops at a non-finite loss, and adds the first non-finite tensor to any `Diverged`."""

    def __init__(self, net: nn.Module, recorder: Recorder, seeder: Seeder, ranks: Ranks) -> None:
        self.net, self.recorder, self.seeder, self.ranks = net, recorder, seeder, ranks
        self.step = 0
        self.batches: list[tuple[Any, int]] = []  # those of the latest step, with their indices
        self.losses: list[tuple[int, _HostCopy]] = []  # not yet looked at, each with its place in `batches`
        self.first_bad: int | None = None  # a place in `batches`
        self.is_replaying = False

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        if trainer.global_step != self.step:
            self.step, self.batches = trainer.global_step, []
        self.batches.append((batch, index))

    def on_before_backward(self, trainer: Trainer, model: Any, loss: Tensor) -> None:
        if self.is_replaying:
            raise _EndOfReplay
        # With a gradient scaler and manual optimization, the module itself deals with a non-finite loss.
        module_handles_it = not model.automatic_optimization and getattr(trainer.precision_plugin, "scaler", None)
        if loss.device.type in ("cpu", "cuda") and has_values(loss) and not module_handles_it:
            self.losses.append((len(self.batches) - 1, _HostCopy(loss.detach())))

    def on_before_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Optimizer) -> None:
        if self.is_replaying:
            raise _EndOfReplay
        bad = [place for place, loss in self.losses if not loss.is_finite()]
        self.losses = []
        if from_the_end := self.ranks.all_reduce_max(len(self.batches) - bad[0] if bad else 0):
            self.first_bad = len(self.batches) - from_the_end
            self.recorder.check_finite(trainer)  # an earlier gradient may be the cause
            raise Diverged("loss", self.step + 1)

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        """Every rank raises `Diverged` at the same point, so all of them take part."""
        if not isinstance(exception, Diverged):
            return
        findings = []
        if exception.what == "gradient":
            findings = self._over_ranks(_first_gradient(model, self.recorder.bad_norms))
        elif exception.what != "loss" or self.first_bad is not None:  # else updates have since spoilt every weight
            findings = self._over_ranks(_first_weight(model)) or self._over_ranks(self._replay(trainer, model))
        if findings:
            _, exception.kind, name = min(findings)
            exception.add_line(self._describe(model, exception.kind, name))

    def _over_ranks(self, finding: Finding | None) -> list[Finding]:
        return [one for one in self.ranks.all_gather(finding) if one]

    def _replay(self, trainer: Trainer, model: Any) -> Finding | None:
        """Run the failed micro-batch again, and return the first non-finite input or output of a module.

        The forward pass runs to its end, since other ranks wait for this one's collectives.
        """
        events: list[tuple[bool, str, str]] = []

        def note(kind: str, name: str, module: nn.Module, *inputs_and_output: Any) -> None:
            events.append((any(map(_is_spoilt, torch.utils._pytree.tree_leaves(inputs_and_output[-1]))), kind, name))

        self.is_replaying = True
        with ExitStack() as stack, suppress(Exception):  # an error here must not hide the divergence
            batch, index = self.batches[self.first_bad or 0]
            for name, module in model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(note, "input", name)))
                    stack.enter_context(module.register_forward_hook(partial(note, "output", name)))
            self.seeder.on_train_batch_start(trainer, model, batch, index)
            takes_index = is_param_in_hook_signature(model.training_step, "batch_idx", min_args=2)
            with forced_eager():
                trainer.strategy.training_step(*((batch, index) if takes_index else (batch,)))
        return next(((place, kind, name) for place, (is_bad, kind, name) in enumerate(events) if is_bad), None)

    def _describe(self, model: nn.Module, kind: str, name: str) -> str:
        names = {module: name for name, module in model.named_modules()}
        blocks = [names[block] for block in named_blocks(self.net).values()]
        layer = next((number for number, block in enumerate(blocks) if f"{name}.".startswith(f"{block}.")), None)
        name = name if self.net is model else name.removeprefix("net.")
        tensor = f"the weight {name}" if kind == "weight" else f"the {kind} of {name}"
        return f"The first non-finite tensor was {tensor}{'' if layer is None else f', in layer {layer}'}."


class _EndOfReplay(Exception):
    """Ends the replay of a module with manual optimization, before it updates its weights."""


class _HostCopy:
    """An asynchronous copy of a loss. It is read only once the backward pass is queued, so the GPU never idles."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss.to("cpu", non_blocking=True)
        self.arrival = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def is_finite(self) -> bool:
        if self.arrival is not None:
            self.arrival.synchronize()
        return math.isfinite(self.loss if self.loss.dim() == 0 else self.loss.sum())


def _is_spoilt(value: Any) -> bool:
    """Whether it holds NaN or plus infinity. Minus infinity is allowed, since masks use it."""
    return isinstance(value, Tensor) and value.is_floating_point() and not bool((local(value) < torch.inf).all())


def _first_weight(model: nn.Module) -> Finding | None:
    weights = enumerate(model.named_parameters())
    return next(((place, "weight", name) for place, (name, x) in weights if not local(x).isfinite().all()), None)


def _first_gradient(model: nn.Module, norms: dict[Tensor, Tensor]) -> Finding | None:
    """Searched from the last weight to the first, since a bad gradient spreads in that direction."""
    for place, (name, weight) in enumerate(reversed(list(model.named_parameters()))):
        if weight in norms and not local(norms[weight]).isfinite():
            return place, "gradient", name
    return None
