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
            total = _summed_loss(linear(x, self.weight), targets)
        elif torch.is_grad_enabled():
            total = _ChunkedLoss.apply(x, self.weight, targets, rows)
        else:
            chunks = zip(x.split(rows), targets.split(rows), strict=True)
            total = torch.stack([_summed_loss(linear(part, self.weight), wanted) for part, wanted in chunks]).sum()
        return total / (targets != IGNORE).sum().clamp(min=1)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
        total, x_grad, weight_grad = x.new_zeros((), dtype=torch.float32), torch.empty_like(x), torch.zeros_like(weight)
        for chunk, wanted, chunk_grad in zip(x.split(rows), targets.split(rows), x_grad.split(rows), strict=True):
            scores = linear(chunk, weight).float()
            torch.log_softmax(scores, 1, out=scores)  # all in place: many large temporaries would fragment the heap
            total += F.nll_loss(scores, wanted, ignore_index=IGNORE, reduction="sum")
            counts = (wanted != IGNORE).float()[:, None]
            grad = scores.exp_().mul_(counts).scatter_add_(1, wanted.clamp(min=0)[:, None], -counts).to(x.dtype)
            chunk_grad.copy_(grad @ weight)
            weight_grad += grad.T @ chunk
            del scores, grad
        ctx.save_for_backward(x_grad, weight_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * scale, weight_grad * scale, None, None
