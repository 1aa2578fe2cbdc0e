"""The rows of layers.csv: how large each layer's activations, gradients, weights and updates are."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from zoo.components.cache import KVCache
from zoo.components.context import Context
from zoo.components.observer import Observer, current_observer, observing
from zoo.components.roles import Attention
from zoo.components.terms import AuxRecorder, collect
from zoo.kernels.scores import Scores
from zoo.kernels.tracing import forced_eager, is_compiled, without_side_effects
from zoo.models.transformer import named_blocks
from zoo.optim.shards import is_sharded, local, stored_values
from zoo.runs.folder import Run
from zoo.runs.metrics import Row
from zoo.training.callbacks.steps import StepEnd
from zoo.training.internals import LeanCallback, patched

FIRST_STEPS, INTERVAL = (1, 10, 20, 50), 100  # the steps that are sampled, beside the last
MAX_QUERIES = 512  # of a longer row, evenly spaced ones are scored
MAX_SCORES = 2**22  # in memory at a time, unless one query of each row and head has more

_SIZES = ("activation_rms", "gradient_rms", "weight_rms", "update_rms")


class LayerMonitor(LeanCallback):
    """Measures a few of the run's own steps as they happen. It goes after `StepEnd`."""

    def __init__(self, run: Run, net: nn.Module, step_end: StepEnd) -> None:
        self.run, self.net, self.step_end = run, net, step_end
        self.blocks: list[nn.Module] = []
        self.sample: _Sample | None = None  # of the step under way
        self.forward_pass = ExitStack()

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self.blocks = list(named_blocks(self.net).values())
        if self.blocks and trainer.is_global_zero:  # rows written after the checkpoint go, and are made again
            self.run.layers.write(self.run.folder / "layers.csv")

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        step = trainer.global_step + 1
        if not (self.blocks and (step in FIRST_STEPS or step % INTERVAL == 0 or step == trainer.max_steps)):
            return
        self.sample = self.sample or _Sample(self.blocks)
        self.forward_pass.enter_context(observing(self.sample))
        for module in _compiled_modules(self.net, set(self.blocks)):
            call = partial(_call_twice, module, module._compiled_call_impl or module._call_impl, model.device)
            self.forward_pass.enter_context(patched(module, {"_compiled_call_impl": call}))

    def on_before_backward(self, trainer: Trainer, model: Any, loss: Tensor) -> None:
        if self.sample and model.automatic_optimization:
            self.forward_pass.close()

    def on_before_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Optimizer) -> None:
        if self.sample:
            self.sample.before_update({weight for group in optimizer.param_groups for weight in group["params"]})

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        if not self.sample:
            return
        self.forward_pass.close()
        if self.step_end.is_step_done:
            sample, self.sample = self.sample, None
            sample.after_update()
            file = self.run.folder / "layers.csv" if trainer.is_global_zero else None
            for row in sample.rows(trainer):
                self.run.layers.append(row, file)

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        self.forward_pass.close()
        self.blocks, self.sample = [], None


class _Sample(Observer):
    """One step's figures on this rank. They stay on the device until the step is over."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__(blocks)
        # By block and column: each tensor's norm, its number of values, and the number of ranks that it is split over
        self.norms: dict[tuple[nn.Module, str], list[tuple[Tensor, int, int | None]]] = defaultdict(list)
        self.scores: dict[nn.Module | None, list[Tensor]] = defaultdict(list)
        self.old_weights: dict[Tensor, Tensor] = {}

    def on_output(self, block: nn.Module, output: Tensor) -> None:
        if isinstance(output, Tensor):
            self.norms[block, "activation_rms"].append((_norm(output), output.numel(), None))

    def on_attention(self, scores: Scores, context: Context, is_cross: bool) -> None:
        batch, heads, length, _ = scores.q.shape
        stride = math.ceil(length / MAX_QUERIES)
        tile = stride * max(1, MAX_SCORES // max(1, batch * heads * scores.k.size(2)))
        with without_side_effects(scores.q.device):
            for start in range((length - 1) % stride, length, tile) if scores.q.numel() else ():
                values, visible = scores.of_queries(slice(start, start + tile, stride)).dense()
                self.scores[self.running].append(torch.where(visible, values, -torch.inf).max())

    def before_update(self, stepped: set[Tensor]) -> None:
        for block in self.blocks:
            for weight in block.parameters():
                if weight in stepped and weight.requires_grad and weight not in self.old_weights:
                    self.old_weights[weight] = local(weight.detach()).to("cpu", copy=True)  # the device may be full
                if weight in stepped and weight.grad is not None:
                    self._add(block, "gradient_rms", weight, stored_values(local(weight.grad)))

    def after_update(self) -> None:
        for block in self.blocks:
            for weight in (weight for weight in block.parameters() if weight.is_floating_point()):
                new = local(weight.detach())
                self._add(block, "weight_rms", weight, new)
                if weight in self.old_weights:
                    self._add(block, "update_rms", weight, new - self.old_weights[weight].to(new.device))

    def _add(self, block: nn.Module, column: str, weight: Any, values: Tensor) -> None:
        places = enumerate(weight.placements if is_sharded(weight) else ())
        n_shards = math.prod(weight.device_mesh.size(dim) for dim, place in places if not place.is_replicate())
        self.norms[block, column].append((_norm(values), local(weight.detach()).numel(), n_shards))

    def rows(self, trainer: Trainer) -> list[Row]:
        """Over all ranks, each of which must call this."""
        sums = torch.zeros(len(self.blocks), len(_SIZES), 2, dtype=torch.float64)  # of squares, and of values
        for (block, column), entries in self.norms.items():
            norms = torch.stack([norm for norm, _, _ in entries]).tolist()
            shares = [(n_shards or trainer.world_size) / trainer.world_size for _, _, n_shards in entries]
            squares = sum(share * norm * norm for share, norm in zip(shares, norms, strict=True))
            count = sum(share * size for share, (_, size, _) in zip(shares, entries, strict=True))
            sums[self.blocks.index(block), _SIZES.index(column)] = sums.new_tensor([squares, count])
        scores = [
            float(torch.stack(self.scores[one]).max()) if one in self.scores else -math.inf for one in self.blocks
        ]
        if trainer.world_size > 1:
            device = trainer.strategy.root_device
            sums = trainer.strategy.reduce(sums.to(device), reduce_op="sum")
            scores = trainer.strategy.reduce(torch.tensor(scores, device=device), reduce_op="max").tolist()

        rows: list[Row] = []
        for layer, (totals, score) in enumerate(zip(sums.tolist(), scores, strict=True)):
            figures = {name: math.sqrt(x / count) for name, (x, count) in zip(_SIZES, totals, strict=True) if count}
            figures |= {} if score == -math.inf else {"max_attention_score": score}
            rounded = {name: float(f"{value:.6g}") for name, value in figures.items()}
            rows.append({"step": trainer.global_step, "layer": layer} | rounded)
        return rows


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.detach(), dtype=torch.promote_types(tensor.dtype, torch.float32))


def _compiled_modules(module: nn.Module, blocks: set[nn.Module]) -> set[nn.Module]:
    """The outermost ones that hide a block or an attention from an observer."""
    if not is_compiled(module):
        return {found for child in module.children() for found in _compiled_modules(child, blocks)}
    return {module} if any(part in blocks or isinstance(part, Attention) for part in module.modules()) else set()


def _call_twice(module: nn.Module, compiled: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Uncompiled, for the observer alone, and then as always. An observer in the graph could change its rounding."""
    has_cache = any(isinstance(getattr(x, "cache", x), KVCache) for x in (*args, *kwargs.values()))
    if current_observer() is not None and not has_cache:
        with without_side_effects(device):
            _run_uncompiled(module, *torch.utils._pytree.tree_map(_own_copy, (args, kwargs)))
    with observing(None):
        return compiled(*args, **kwargs)


def _run_uncompiled(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """In eval mode, so that no running statistic moves. A module's own `eval` may do more, such as merging weights."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with forced_eager(), collect():
            module._call_impl(*args, **kwargs)
    finally:
        for part in training:
            part.training = True


def _own_copy(value: Any) -> Any:
    if isinstance(value, Context):
        return replace(value, training=False, memo=dict(value.memo), aux=AuxRecorder([], dict(value.shared)))
    return value.clone() if isinstance(value, Tensor) else value
