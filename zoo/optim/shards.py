"""Moving between a whole tensor and FSDP2's shards of it. A plain tensor passes through."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module is slow to import


def whole(tensor: Any) -> Tensor:
    """Gather the shards. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, model: Any) -> Tensor:
    """This rank's shard of a tensor that every rank holds whole."""
    if not is_sharded(model):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
