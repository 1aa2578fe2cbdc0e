"""The output layer, and its loss without the memory that all logits would take."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.batch import IGNORE
from zoo.kernels.linear import Linear, linear, product
from zoo.kernels.recompute import recomputed
from zoo.kernels.tracing import autocast_dtype, is_exporting, planned_device

_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}  # a GPU needs large chunks to stay busy


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")


class Head(Linear):
    """Maps (B, T, d_model) to logits or, given (B, T) targets, to the mean cross-entropy in fp32.

    The logits are multiplied by `scale` and then, as in Gemma 2, kept within `cap` by tanh.
    """

    def __init__(self, d_model: int, vocab_size: int, scale: float = 1.0, cap: float | None = None) -> None:
        super().__init__(d_model, vocab_size, bias=False)
        self.scale, self.cap = scale, cap

    def logits(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        if self.cap is not None:
            return self.cap * torch.tanh(logits * (self.scale / self.cap))
        return logits if self.scale == 1 else logits * self.scale

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return self.logits(input)
        rows, is_linear = self._chunk_rows(input), self.scale == 1 and self.cap is None
        needs_loss_scale = autocast_dtype(input) is torch.float16  # which `_ChunkedLoss` would apply too late
        if is_linear and not needs_loss_scale and torch.is_grad_enabled() and targets.numel() > rows:
            total = _ChunkedLoss.apply(input.flatten(0, 1), self.weight, targets.flatten(), rows)
        else:
            total = self.summed(input, targets)
        return total / (targets != IGNORE).sum().clamp(min=1)

    def summed(
        self, x: Tensor, targets: Tensor, loss: Callable[..., Tensor] = summed_cross_entropy, *more: Tensor
    ) -> Tensor:
        """The sum of `loss(logits, targets, *more)` over chunks of the positions.

        A chunk's logits are (N, vocab_size), in fp32. Each of `more` is (B, T, ...), and is cut as the targets are.
        """

        def of_chunk(chunk: Tensor, *others: Tensor) -> Tensor:
            return loss(self.logits(chunk).float(), *others)

        rows, inputs = self._chunk_rows(x), [x.flatten(0, 1), targets.flatten(), *(one.flatten(0, 1) for one in more)]
        if len(inputs[0]) <= rows:
            return of_chunk(*inputs)
        chunks = zip(*(one.split(rows) for one in inputs), strict=True)
        return torch.stack([recomputed(of_chunk, *chunk) for chunk in chunks]).sum(0)

    def _chunk_rows(self, x: Tensor) -> int:
        if is_exporting():  # whose graph must hold for any length
            return x.size(0) * x.size(1)
        return max(1, _CHUNK_LOGITS.get(planned_device(x) or x.device.type, 2**26) // self.out_features)


class _ChunkedLoss(torch.autograd.Function):
    """A linear layer's loss, with each chunk's gradients at once: its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
        total, x_grad = x.new_zeros((), dtype=torch.float32), torch.empty_like(x)
        exact = torch.promote_types(weight.dtype, torch.float32)  # bf16 would lose the small chunks of a long sum
        weight_grad = torch.zeros_like(weight, dtype=exact) if ctx.needs_input_grad[1] else None  # unless frozen
        for chunk, wanted, chunk_grad in zip(x.split(rows), targets.split(rows), x_grad.split(rows), strict=True):
            scores = linear(chunk, weight).float()
            torch.log_softmax(scores, 1, out=scores)  # all in place: many large temporaries would fragment the heap
            # Not `+=`: compiled by torch 2.11, an output that was changed in place gets no gradient.
            total = total + F.nll_loss(scores, wanted, ignore_index=IGNORE, reduction="sum")
            counts = (wanted != IGNORE).float()[:, None]
            grad = scores.exp_().mul_(counts).scatter_add_(1, wanted.clamp(min=0)[:, None], -counts).to(x.dtype)
            chunk_grad.copy_(product(grad, weight))
            if weight_grad is not None:
                weight_grad += grad.T @ chunk
            del scores, grad
        ctx.save_for_backward(x_grad, weight_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * scale, None if weight_grad is None else weight_grad * scale, None, None
