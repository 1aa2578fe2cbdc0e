"""Work that needs whole matrices, such as Muon's, shared out so that one rank does each matrix."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.optim.shards import is_sharded, is_sharded_by_rows

Transform = Callable[[dict[int, Tensor]], list[Tensor]]  # of tensors by their index in a list; it keeps the shapes

_MIN_BUCKET = 2**22  # values for each rank


def map_matrices(
    function: Callable[[Tensor], Tensor],
    tensors: list[Any],
    replicas: Any = None,
    dtype: torch.dtype | None = None,
    pieces: Sequence[Sequence[int] | None] | None = None,
) -> list[Tensor]:
    """Apply `function` to whole matrices, under any layout of devices. Every rank must call this.

    Args:
        function: Maps a batch of matrices, (N, rows, columns), to one of the same shape, each matrix on its own.
        tensors: Matrices, or stacks of them. If FSDP2 has sharded them, the results are sharded like a parameter.
        replicas: The process group of ranks that hold the same weights, which then share the work.
        dtype: That of the results; by default, that of the tensors.
        pieces: For each tensor, the rows of the pieces that `function` gets as matrices of their own, or None.
    """
    dtype = dtype or tensors[0].dtype
    transform = partial(_in_batches, function, pieces or [None] * len(tensors), dtype)
    meshes: dict[Any, dict[int, Any]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        meshes[tensor.device_mesh if is_sharded(tensor) else None][index] = tensor
    results: dict[int, Tensor] = {}
    for mesh, alike in meshes.items():
        if mesh is not None:
            results |= _over_mesh(transform, alike, dtype, mesh)
        elif replicas is not None:
            results |= _over_replicas(transform, alike, dtype, replicas)
        else:
            results |= zip(alike, transform(alike), strict=True)
    return [results[index] for index in range(len(tensors))]


def buckets(tensors: list[Any]) -> list[list[Any]]:
    """Split sharded tensors into buckets of about one large matrix per rank, to limit the memory that copies take."""
    if not any(map(is_sharded, tensors)):
        return [tensors]
    limit = dist.get_world_size() * max(_MIN_BUCKET, *(tensor.shape[-2:].numel() for tensor in tensors))
    runs: list[list[Any]] = [[]]
    for tensor in tensors:
        if runs[-1] and sum(one.numel() for one in [*runs[-1], tensor]) > limit:
            runs.append([])
        runs[-1].append(tensor)
    return runs


def _in_batches(
    function: Callable[[Tensor], Tensor],
    pieces: Sequence[Sequence[int] | None],
    dtype: torch.dtype,
    tensors: dict[int, Tensor],
) -> list[Tensor]:
    """One call for all the pieces of one shape."""
    results = {index: tensor.new_empty(tensor.shape, dtype=dtype) for index, tensor in tensors.items()}
    batches = defaultdict(list)
    for index, tensor in tensors.items():
        rows = pieces[index] or [tensor.size(-2)]
        for given, result in zip(_equal_pieces(tensor, rows), _equal_pieces(results[index], rows), strict=True):
            if given.numel():  # a rank may hold none of a short stack
                batches[given.shape[-2:]].append((given.flatten(0, -3), result))
    for batch in batches.values():
        mapped = function(torch.cat([given for given, _ in batch])).split([len(given) for given, _ in batch])
        for (_, result), values in zip(batch, mapped, strict=True):
            result.copy_(values.unflatten(0, result.shape[:-2]))
    return list(results.values())


def _equal_pieces(tensor: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """A view, (..., count, rows, columns), of each run of pieces that have the same size."""
    runs = [(len(list(run)), size) for size, run in groupby(rows)]
    views = tensor.split([count * size for count, size in runs], dim=-2)
    return [view.unflatten(-2, run) for view, run in zip(views, runs, strict=True)]


def _over_mesh(transform: Transform, tensors: dict[int, Any], dtype: torch.dtype, mesh: Any) -> dict[int, Tensor]:
    """A stack is sharded into whole matrices, which each rank can take alone. A matrix is sharded by rows."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def along_first_dim(tensor: Any) -> Any:
        if tensor.dim() > 2 and is_sharded_by_rows(tensor):
            return tensor
        return tensor.redistribute(mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(0)])  # as FSDP2's gradients are

    tensors = {index: along_first_dim(tensor) for index, tensor in tensors.items()}
    stacks = {index: tensor.to_local() for index, tensor in tensors.items() if tensor.dim() > 2}
    shards = dict(zip(stacks, transform(stacks), strict=True))
    if matrices := {index: tensor for index, tensor in tensors.items() if index not in stacks}:
        shards |= _over_shards(transform, matrices, dtype, mesh.get_group(mesh.ndim - 1))
    return {
        index: DTensor.from_local(shards[index], mesh, x.placements, shape=x.shape, stride=x.contiguous().stride())
        for index, x in tensors.items()
    }


def assign(matrices: dict[int, Tensor], n_ranks: int) -> list[list[int]]:
    """The matrices of each rank. The costliest come first, and each goes to the rank with the least work."""
    costs = {index: matrix.numel() * min(matrix.shape[-2:]) for index, matrix in matrices.items()}
    owned: list[list[int]] = [[] for _ in range(n_ranks)]
    work = [0] * n_ranks
    for index in sorted(costs, key=lambda index: -costs[index]):
        rank = work.index(min(work))
        owned[rank].append(index)
        work[rank] += costs[index]
    return owned


def _over_replicas(
    transform: Transform, matrices: dict[int, Tensor], dtype: torch.dtype, group: Any
) -> dict[int, Tensor]:
    """`transform(matrices)`, whose results have this dtype, where every rank holds the same matrices."""
    owned = assign(matrices, group.size())
    sizes = [[matrices[index].numel() for index in indices] for indices in owned]
    gathered = next(iter(matrices.values())).new_empty(group.size(), max(map(sum, sizes)), dtype=dtype)
    mine = _flat(transform({index: matrices[index] for index in owned[group.rank()]}), gathered)
    dist.all_gather_into_tensor(
        gathered.flatten(), torch.nn.functional.pad(mine, (0, gathered.size(1) - len(mine))), group
    )
    results: dict[int, Tensor] = {}
    for row, indices, counts in zip(gathered, owned, sizes, strict=True):
        results |= dict(zip(indices, row[: sum(counts)].split(counts), strict=True))
    return {index: results[index].view(matrix.shape) for index, matrix in matrices.items()}


def _over_shards(transform: Transform, matrices: dict[int, Any], dtype: torch.dtype, group: Any) -> dict[int, Tensor]:
    """This rank's rows of `transform(matrices)`, for matrices whose rows FSDP2 has divided among the ranks."""
    ranks, shards = range(group.size()), {index: matrix.to_local() for index, matrix in matrices.items()}
    owned = assign(matrices, group.size())
    by_owner, mine = [index for indices in owned for index in indices], owned[group.rank()]
    to_owners = [sum(shards[index].numel() for index in indices) for indices in owned]
    held = [[_rows(matrices[index], rank, group.size()) * matrices[index].size(1) for index in mine] for rank in ranks]
    from_ranks, sent = list(map(sum, held)), torch.cat([shards[index].flatten() for index in by_owner])

    received = _exchange(sent, to_owners, from_ranks, group)
    parts = [chunk.split(sizes) for chunk, sizes in zip(received.split(from_ranks), held, strict=True)]
    whole = {index: torch.cat([part[i] for part in parts]).view(matrices[index].shape) for i, index in enumerate(mine)}

    parts = [result.flatten().split([sizes[i] for sizes in held]) for i, result in enumerate(transform(whole))]
    answers = _flat([part[rank] for rank in ranks for part in parts], sent.new_empty(0, dtype=dtype))
    returned = _exchange(answers, from_ranks, to_owners, group).split([shards[index].numel() for index in by_owner])
    return {index: values.view(shards[index].shape) for index, values in zip(by_owner, returned, strict=True)}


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
