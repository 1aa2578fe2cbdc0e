"""Tensors that FSDP2 may have sharded: their rows, their saved state and their norms. Plain tensors work too."""

import math
from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from zoo.deferred import in_memory
from zoo.kernels.tracing import eager_on_cpu
from zoo.torch_private import foreach

_MIN_DOT = 2**18  # values from which a dot product, on all threads, beats the norm on one


def is_sharded(tensor: Any) -> bool:
    return hasattr(type(tensor), "full_tensor")  # a DTensor, whose module is slow to import


def by_mesh(tensors: list[Any]) -> list[list[Any]]:
    """The tensors of each device mesh, and the plain ones. One call of torch's cannot take a mix of them."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device_mesh if is_sharded(tensor) else None].append(tensor)
    return list(alike.values())


def full_tensor(tensor: Any) -> Tensor:
    """Gather the shards. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """What this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def is_sharded_by_rows(tensor: Any) -> bool:
    """Whether ranks hold ranges of its first dimension, as with FSDP2's weights. Several may hold the same range."""
    if not is_sharded(tensor) or tensor.dim() == 0:
        return False
    return all(place.is_replicate() or getattr(place, "dim", None) == 0 for place in tensor.placements)


def own_rows(tensor: Any) -> slice:
    """The range that this rank holds of a tensor that is sharded by rows."""
    start, count, mesh = 0, len(tensor), tensor.device_mesh
    for dim in reversed(range(mesh.ndim)):  # the experts are spread first, and FSDP2 shards those of each rank
        if not tensor.placements[dim].is_replicate():
            chunk = math.ceil(count / mesh.size(dim))
            skipped = min(count, chunk * mesh.get_local_rank(dim))
            start, count = start + skipped, min(chunk, count - skipped)
    return slice(start, start + count)


def is_first_copy(tensor: Any) -> bool:
    """Whether no lower rank holds the same shard."""
    places = enumerate(tensor.placements)
    return not any(place.is_replicate() and tensor.device_mesh.get_local_rank(dim) for dim, place in places)


def shard_state(value: Any, param: Any) -> Any:
    """A copy of a parameter's saved value, or of one item of its optimizer state, in that parameter's layout."""
    if not isinstance(value, Tensor) or is_sharded(value):
        return value
    if not is_sharded(param) or value.dim() == 0:
        return in_memory(value).clone()
    from torch.distributed.tensor import DTensor

    if value.shape != param.shape:  # whole on every rank
        return DTensor.from_local(in_memory(value).to(param.device, copy=True), param.device_mesh)
    rows = in_memory(value[own_rows(param)]).to(param.device, copy=True)
    return DTensor.from_local(rows, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a sparse tensor stores. A dense tensor passes through."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The norm over all of them, sharded or not. Every rank must call this."""
    return joint_norm(each_norm(dict(enumerate(tensors))))


def gradient_norms(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """The norm of each parameter's gradient, if it has one."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return each_norm({param: stored_values(grad) for param in params if (grad := param.grad) is not None})


def each_norm(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Each tensor's norm, under its key. The norm of a sharded tensor is not yet reduced over the ranks."""
    small, large = defaultdict[Any, dict[Any, Tensor]](dict), {}
    for key, tensor in tensors.items():
        is_large = tensor.numel() >= _MIN_DOT
        if is_large and tensor.dtype is torch.float32 and eager_on_cpu(tensor) and tensor.is_contiguous():
            large[key] = tensor.view(-1).dot(tensor.view(-1)).sqrt()
        else:
            small[getattr(tensor, "device_mesh", None)][key] = tensor
    norms: dict[Any, Tensor] = {}
    for alike in small.values():
        norms.update(zip(alike, foreach("norm", list(alike.values())), strict=True))
    return norms | large


def joint_norm(norms: dict[Any, Tensor]) -> Tensor:
    """The norm over all the tensors whose norms `each_norm` gave. Every rank must call this."""
    stacks = [torch.stack(alike) for alike in by_mesh(list(norms.values()))]
    return reduce(torch.hypot, [full_tensor(torch.linalg.vector_norm(stack)) for stack in stacks])


def clip_gradients(params: list[Any], limit: float, algorithm: str | None, norm: Tensor) -> None:
    """Clip each value if `algorithm` is "value". Otherwise scale the gradients, whose joint norm is `norm`."""
    for alike in by_mesh(params):
        if algorithm == "value":
            torch.nn.utils.clip_grad_value_(alike, limit)
        else:
            torch.nn.utils.clip_grads_with_norm_(alike, limit, norm)
