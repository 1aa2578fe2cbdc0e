"""The output layer, and its loss without the memory that all logits would take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.components.linear import Linear, linear

IGNORE = -100  # a target that is left out of the loss

_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}  # a GPU needs large chunks to stay busy


class Head(Linear):
    """Maps (B, T, d_model) to logits or, given (B, T) targets, to the mean cross-entropy in fp32."""

    def __init__(self, d_model: int, vocab_size: int) -> None:
        super().__init__(d_model, vocab_size, bias=False)

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return super().forward(input)
        x, targets = input.flatten(0, 1), targets.flatten()
        rows = max(1, _CHUNK_LOGITS.get(x.device.type, 2**26) // self.out_features)
        if torch.compiler.is_compiling() or len(x) <= rows:
            total = _summed_loss(x, self.weight, targets)
        elif torch.is_grad_enabled():
            total = _ChunkedLoss.apply(x, self.weight, targets, rows)
        else:
            chunks = zip(x.split(rows), targets.split(rows), strict=True)
            total = torch.stack([_summed_loss(chunk, self.weight, wanted) for chunk, wanted in chunks]).sum()
        return total / (targets != IGNORE).sum().clamp(min=1)


def _summed_loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(linear(x, weight).float(), targets, ignore_index=IGNORE, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
        x, weight = x.detach(), weight.detach().requires_grad_()
        total, x_grads = x.new_zeros((), dtype=torch.float32), []
        for chunk, wanted in zip(x.split(rows), targets.split(rows), strict=True):
            with torch.enable_grad():
                loss = _summed_loss(chunk.requires_grad_(), weight, wanted)
            loss.backward()
            total += loss
            x_grads.append(chunk.grad)
        ctx.save_for_backward(torch.cat(x_grads), weight.grad)  # type: ignore[arg-type]
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * scale, weight_grad * scale, None, None
