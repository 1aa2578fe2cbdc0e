"""The matrix product behind every projection, on faster CPU kernels where PyTorch's own choice is slow.

On AMD processors MKL multiplies a matrix by a vector far below the speed of memory and, on those with AVX-512, trails
oneDNN. `linear` takes other kernels that ship in PyTorch. It chooses by processor, dtype and size alone, so a run
repeats bit for bit, and it keeps no copy of any weight.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.hardware import cpu_name, is_m1_or_m2
from zoo.kernels.tracing import eager_on_cpu, is_decoding_on_cpu, runs_while_tracing
from zoo.torch_private import torch_has

FAST_CPU = "AMD" in cpu_name() and torch.backends.mkldnn.is_available()
FAST_CPU &= torch_has("_C._get_mkldnn_enabled", "_C._set_mkldnn_enabled", "ops.mkldnn._linear_pointwise")
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # without it, MKL's product of matrices is the faster

# Below these sizes a faster kernel does not repay the cost of calling it.
_MIN_WEIGHTS = 2**16  # for a single row
_MIN_PRODUCTS = 2**24  # rows x weights
_MIN_ROWS = 32  # fewer rows count as this many, since their time goes into reading the weights

_SLICES = 16  # MKL keeps one matrix-vector product on one thread, but shares out a batch of them
_STREAMS = 8  # a core reads memory about 1.4 times as fast from this many places at once as from one

# On the GPU of an M1 or M2, a product that sums more terms than this reads past its operands (pytorch/pytorch#195163).
MPS_MAX_TERMS = 32_766


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, equal to it up to rounding. `torch.backends.mkldnn.enabled = False` makes it `F.linear` itself."""
    if x.is_mps and max(weight.shape) > MPS_MAX_TERMS and _has_long_sum_fault():
        return _linear_in_pieces(x, weight, bias)
    if is_decoding_on_cpu(x) and _is_one_token(x, weight):
        y = fused_matvec(x, weight)
        return (y if bias is None else y + bias).to(x.dtype)
    if FAST_CPU and eager_on_cpu(x, weight, bias) and _suits_kernels(x, weight, bias):
        rows, weights = x.numel() // x.size(-1), weight.numel()
        if rows == 1 and weights >= _MIN_WEIGHTS and not torch.is_grad_enabled():
            return _matvec(x, weight, bias)
        if _AVX512 and x.dtype is torch.float32 and max(rows, _MIN_ROWS) * weights >= _MIN_PRODUCTS:
            return _OneDNNLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear` on the kernels of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a matrix `b`, with any number of terms in each sum."""
    if not (a.is_mps and len(b) > MPS_MAX_TERMS and _has_long_sum_fault()):
        return a @ b
    pieces = [left @ right for left, right in zip(a.split(MPS_MAX_TERMS, -1), b.split(MPS_MAX_TERMS), strict=True)]
    return torch.stack(pieces).sum(0).to(pieces[0].dtype)


def require_short_sums(x: Tensor, n_keys: int) -> None:
    """Refuse a model's input, (B, T, ...), if attention or a weight's gradient would sum too many terms."""
    if not x.is_mps:
        return
    n_tokens = max(n_keys, x.size(0) * x.size(1) if torch.is_grad_enabled() else 0)
    if n_tokens > MPS_MAX_TERMS and _has_long_sum_fault():
        raise ZooError(
            f"On an M1 or M2, MPS gives wrong sums over more than {MPS_MAX_TERMS:,} tokens, and this call has "
            f"{n_tokens:,}. Lower --data.micro_batch_size or the length, or use the CPU."
        )


@runs_while_tracing
def _has_long_sum_fault() -> bool:
    return is_m1_or_m2()


def _linear_in_pieces(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The outputs are split too, since the gradient of `x` sums over them."""
    y = torch.cat([product(x, rows.T) for rows in weight.split(MPS_MAX_TERMS)], -1)
    return y if bias is None else y + bias.to(y.dtype)


def fused_matvec(x: Tensor, weight: Tensor, chosen: Tensor | None = None) -> Tensor:
    """`x @ weight.T` in at least fp32, from weights of any type. Only for compiled code, which widens as it reads.

    With `chosen`, `weight` is a stack of matrices, and each row of `x` takes the one at its index. None is copied.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    streams = _STREAMS if chosen is None else _STREAMS // 2  # an expert's gate and up are read in one loop
    x, parts = x.to(wide).unsqueeze(-2), weight.chunk(math.gcd(weight.size(-2), streams), -2)
    if chosen is not None:  # part by part, since the compiler would store a selection that several sums read
        parts = tuple(part[chosen] for part in parts)
    return torch.cat([(part.to(wide) * x).sum(-1) for part in parts], -1)


def _is_one_token(x: Tensor, weight: Tensor) -> bool:
    """Whether `x` is one token, and `weight` a plain tensor of the same dtype."""
    return type(weight) in (Tensor, nn.Parameter) and x.dtype is weight.dtype and x.shape == (1, 1, weight.size(-1))


def _suits_kernels(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The kernels check little themselves, so `F.linear` handles, or refuses, whatever is unusual."""
    return (
        torch._C._get_mkldnn_enabled()
        and weight.dim() == 2
        and weight.is_contiguous()
        and x.dim() > 0
        and x.size(-1) == weight.size(1)
        and x.numel() > 0
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product for a single row, on all threads and with no weight repacked."""
    if x.dtype is torch.bfloat16:  # PyTorch's own dot products, which it takes only when oneDNN is off
        if _has_other_threads():  # the switch is the whole process's, so another thread would see it
            return F.linear(x, weight, bias)
        try:
            torch._C._set_mkldnn_enabled(False)
            y = torch.mv(weight, x.reshape(-1).contiguous())
        finally:
            torch._C._set_mkldnn_enabled(True)
    else:
        (n_out, n_in), row = weight.shape, x.contiguous().view(1, -1)
        even = n_out - n_out % _SLICES
        slices = (weight if even == n_out else weight[:even]).view(_SLICES, even // _SLICES, n_in)
        y = torch.bmm(slices, row.t().expand(_SLICES, n_in, 1))
        if even < n_out:
            y = torch.cat([y.flatten(), weight[even:] @ row[0]])
    y = y.view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _has_other_threads() -> bool:
    """Apart from the one that a download's progress bar leaves behind, which multiplies nothing."""
    return sum(thread.name != "tqdm_monitor" for thread in threading.enumerate()) > 1


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    """oneDNN's fp32 product, for the output and for both gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias).detach()  # as a view, the output could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        fast = eager_on_cpu(grad) and not torch.is_grad_enabled()  # oneDNN's product has no derivative of its own
        multiply = _onednn if fast else F.linear
        grads = grad.reshape(-1, weight.size(0)).contiguous()  # (rows, out)
        return (
            multiply(grads, weight.T).view(x.shape) if needs_x else None,
            _weight_gradient(multiply, grads, x.reshape(-1, weight.size(1)).contiguous()) if needs_weight else None,
            grads.sum(0) if needs_bias else None,
        )


def _weight_gradient(multiply: Callable[[Tensor, Tensor], Tensor], grads: Tensor, x: Tensor) -> Tensor:
    """`grads.T @ x`. oneDNN reads only its right factor transposed, so take the order that copies less."""
    if grads.numel() <= x.numel() + grads.size(1) * x.size(1):
        return multiply(_transposed(grads), x.T)
    return _transposed(multiply(_transposed(x), grads.T))


def _transposed(matrix: Tensor) -> Tensor:
    """A contiguous `matrix.T`. Given a third dimension, PyTorch copies on all threads instead of one."""
    return matrix.t().unsqueeze(0).contiguous().squeeze(0)
