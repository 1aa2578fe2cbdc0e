"""A linear layer for each group of rows, as experts need it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.linear import FAST_CPU, eager_on_cpu, linear


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its own matrix. On CUDA in bf16, the host does not wait for the groups' sizes.

    Args:
        x: (rows, in), sorted by group.
        weight: (groups, out, in).
        ends: (groups,) in int32, the row before which each group ends. A group may be empty.
    """
    if x.is_meta:  # where the groups have no sizes
        return F.linear(x, weight[0])
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type):  # which does not know the grouped product
        dtype = torch.get_autocast_dtype(x.device.type)
    if _suits_grouped_mm(x, weight, dtype):
        return F.grouped_mm(x.to(dtype), weight.to(dtype).mT, offs=ends)
    return looped_linear(x, weight, ends)


def looped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The plain path: one product for each group."""
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.cat([linear(rows, matrix) for rows, matrix in zip(x.split(sizes), weight, strict=True)])
    used = [group for group, size in enumerate(sizes) if size]  # in decoding, a few of hundreds
    groups = x.split([sizes[group] for group in used])
    return torch.cat([linear(rows, weight[group]) for rows, group in zip(groups, used, strict=True)])


def _suits_grouped_mm(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    if any(width * dtype.itemsize % 16 for width in weight.shape[1:]):  # it needs rows aligned to 16 bytes
        return False
    if x.is_cuda:
        return dtype is torch.bfloat16
    # On a CPU it only saves copies. That is worth less than skipping idle groups, or than `linear`'s own kernels.
    return not FAST_CPU and eager_on_cpu(x, weight) and len(x) >= 4 * len(weight)
