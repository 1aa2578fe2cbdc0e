"""Sharing out work on whole matrices, so that one rank does each, in one or two collectives for them all."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Transform = Callable[[list[Tensor]], list[Tensor]]  # keeps the shapes


def assign(shapes: list[torch.Size], n_ranks: int) -> list[list[int]]:
    """The matrices of each rank. The costliest come first, and each goes to the rank with the least work."""
    costs = [math.prod(shape) * min(shape[-2:]) for shape in shapes]
    owned: list[list[int]] = [[] for _ in range(n_ranks)]
    work = [0] * n_ranks
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        rank = work.index(min(work))
        owned[rank].append(index)
        work[rank] += costs[index]
    return owned


def over_replicas(transform: Transform, matrices: list[Tensor], dtype: torch.dtype, group: Any) -> list[Tensor]:
    """`transform(matrices)`, whose results have this dtype, where every rank holds the same matrices."""
    owned = assign([matrix.shape for matrix in matrices], group.size())
    sizes = [[matrices[index].numel() for index in indices] for indices in owned]
    gathered = matrices[0].new_empty(group.size(), max(map(sum, sizes)), dtype=dtype)
    mine = _flat(transform([matrices[index] for index in owned[group.rank()]]), gathered)
    dist.all_gather_into_tensor(
        gathered.flatten(), torch.nn.functional.pad(mine, (0, gathered.size(1) - len(mine))), group
    )
    results: dict[int, Tensor] = {}
    for row, indices, counts in zip(gathered, owned, sizes, strict=True):
        results |= dict(zip(indices, row[: sum(counts)].split(counts), strict=True))
    return [results[index].view(matrix.shape) for index, matrix in enumerate(matrices)]


def over_shards(transform: Transform, matrices: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """This rank's rows of `transform(matrices)`, for matrices whose rows FSDP2 has divided among the ranks."""
    group = matrices[0].device_mesh.get_group(matrices[0].device_mesh.ndim - 1)
    ranks, shards = range(group.size()), [matrix.to_local() for matrix in matrices]
    owned = assign([matrix.shape for matrix in matrices], group.size())
    by_owner, mine = [index for indices in owned for index in indices], [matrices[i] for i in owned[group.rank()]]
    to_owners = [sum(shards[index].numel() for index in indices) for indices in owned]
    pieces = [[_rows(matrix, rank, group.size()) * matrix.size(1) for matrix in mine] for rank in ranks]
    from_ranks = list(map(sum, pieces))

    received = _exchange(_flat([shards[index] for index in by_owner], shards[0]), to_owners, from_ranks, group)
    parts = [chunk.split(sizes) for chunk, sizes in zip(received.split(from_ranks), pieces, strict=True)]
    results = transform([torch.cat([part[i] for part in parts]).view(matrix.shape) for i, matrix in enumerate(mine)])

    parts = [result.flatten().split([sizes[i] for sizes in pieces]) for i, result in enumerate(results)]
    answers = _flat([part[rank] for rank in ranks for part in parts], shards[0].new_empty(0, dtype=dtype))
    returned = _exchange(answers, from_ranks, to_owners, group).split([shards[index].numel() for index in by_owner])
    by_index = dict(zip(by_owner, returned, strict=True))
    return [by_index[index].view(shard.shape) for index, shard in enumerate(shards)]


def _rows(matrix: Tensor, rank: int, n_ranks: int) -> int:
    """The rows that a rank holds: equal chunks, of which the last ones may be short or empty."""
    chunk = math.ceil(matrix.size(0) / n_ranks)
    return max(0, min(chunk, matrix.size(0) - rank * chunk))


def _flat(tensors: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]) if tensors else like.new_empty(0)


def _exchange(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: Any) -> Tensor:
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group)
    return received
