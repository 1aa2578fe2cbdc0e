"""Norms on which small models would otherwise spend too many calls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.linear import eager_on_cpu

_MIN_DOT = 2**18  # values from which a dot product, on all threads, beats the norm on one


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`F.rms_norm`. On a CPU that is a chain of small operators, which a single row can do without."""
    inferring = not torch.is_grad_enabled() and eager_on_cpu(x, weight)
    if inferring and weight is not None and x.numel() == x.size(-1) == weight.numel():
        mean_square = torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 / x.numel()
        return torch.addcmul(x.new_zeros(1), x, weight, value=(mean_square + eps) ** -0.5)
    if weight is not None and weight.dtype.itemsize > x.dtype.itemsize:  # the fused kernel takes one dtype
        weight = weight.to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def norm_of_all(tensors: list[Tensor]) -> Tensor:
    """`torch.nn.utils.get_total_norm`, which costs a tiny model's step 2% more."""
    is_large = [tensor.numel() >= _MIN_DOT and _suits_dot(tensor) for tensor in tensors]
    small = [tensor for tensor, large in zip(tensors, is_large, strict=True) if not large]
    flat = [tensor.view(-1) for tensor, large in zip(tensors, is_large, strict=True) if large]
    norms = [*(torch._foreach_norm(small) if small else ()), *(vector.dot(vector).sqrt() for vector in flat)]
    return torch.linalg.vector_norm(torch.stack(norms))


def _suits_dot(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and eager_on_cpu(tensor) and tensor.is_contiguous()
