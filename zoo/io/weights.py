"""A model's weights in Hugging Face files, read and written a piece at a time so that memory holds the model once."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.deferred import from_rows, in_memory, is_deferring
from zoo.errors import ZooError
from zoo.files import write_json
from zoo.io.families.family import Config, Family
from zoo.io.families.table import Interleaved, View, flatten
from zoo.io.quantised import dequantised
from zoo.io.tensor_files import write_file
from zoo.io.weight_files import INDEX, StoredTensor, stored_tensors

SHARD_BYTES = 2 * 10**9

_PIECE = 2**20  # numbers that are read at once


class StoredWeights:
    """The language model's tensors in a folder or on the hub, under the names of a family's table."""

    def __init__(self, source: str, family: Family, n_layers: int, quantisation: Config) -> None:
        self.source, self.family = source, family
        self.embedding, self.head = f"{family.embedding}.weight", f"{family.head}.weight"
        stored = {name: tensor for name, tensor in stored_tensors(source).items() if not family.skips(name, n_layers)}
        try:
            self.tensors = {family.table_name(name): x for name, x in dequantised(stored, quantisation).items()}
        except ZooError as error:
            raise ZooError(f"{source}: {error}") from None
        self.shapes = {name: tensor.shape for name, tensor in self.tensors.items()}

    def require_fit(self, net: Any) -> None:
        """Refuse files that do not match a model, which may be a skeleton."""
        views = self._views(net)
        for name, view in views.items():
            if name not in self.shapes:
                raise ZooError(f"{self.source} lacks the weight {name}, which its config.json calls for.")
            if self.shapes[name] != view.shape:
                raise ZooError(
                    f"{self.source}: the weight {name} has the shape {self.shapes[name]}, "
                    f"but its config.json calls for {tuple(view.shape)}."
                )
        if unknown := self.shapes.keys() - views.keys() - set(self.family.unused(net)):
            raise ZooError(
                f"{self.source} holds the weight {min(unknown)}, for which a {self.family.architecture} has no place."
            )

    @torch.no_grad()
    def copy_into(self, net: Any) -> None:
        views = self._views(net)
        for name, view in views.items():
            is_repeat = name == self.head and is_tied(net) and self.embedding in views
            for target, piece in _pieces(view, self.tensors[name]):
                if not is_repeat:
                    target.copy_(piece)
                elif not torch.equal(target.contiguous(), piece.to(net.head.weight.dtype)):
                    raise ZooError(
                        f"{self.source}: tie_word_embeddings is true, but the head differs from the embedding."
                    )

    def _views(self, net: Any) -> dict[str, View]:
        views = _table(net, self.family, self.shapes) | {self.head: net.head.weight}
        absent = [name for name in (self.head, self.embedding) if name not in self.shapes]
        if absent and is_tied(net):  # the files may hold either or both
            del views[absent[0]]
        return views


def _pieces(view: View, stored: StoredTensor) -> Iterator[tuple[View, Tensor]]:
    """Rows of the view, each with the same rows of the file."""
    if not view.shape:
        yield view, stored.read()
        return
    n_rows = view.shape[0]
    is_fused_by_rows = isinstance(view, Interleaved) and view.dim == 0
    is_read_in_part_later = is_deferring() and isinstance(view, Tensor) and view.is_contiguous()
    step = n_rows if is_fused_by_rows or is_read_in_part_later else max(1, _PIECE // view.shape[1:].numel())
    for first in range(0, n_rows, step):
        end = min(first + step, n_rows)
        yield view if step >= n_rows else _rows_of(view, first, end), _read(stored, first, end)


def _rows_of(view: View, first: int, end: int) -> View:
    if isinstance(view, Interleaved):
        return replace(view, parts=[part[first:end] for part in view.parts])
    return view[first:end]


def _read(stored: StoredTensor, first: int, end: int) -> Tensor:
    if not is_deferring():
        return stored.rows(first, end)
    shape = (end - first, *stored.shape[1:])
    return from_rows(shape, stored.dtype, lambda start, stop: stored.rows(first + start, first + stop).clone())


@torch.no_grad()
def write_weights(net: Any, family: Family, folder: Path, dtype: torch.dtype) -> None:
    """Write a model's weights under a family's names."""
    views = {family.prefix + name: view for name, view in _table(net, family, {}).items()}
    if not is_tied(net):
        views[f"{family.head}.weight"] = net.head.weight
    dtypes = {name: torch.float32 if name.endswith(family.in_fp32) else dtype for name in views}
    write_tensors(views, dtypes, folder)


def write_tensors(views: Mapping[str, View], dtypes: dict[str, torch.dtype], folder: Path) -> None:
    """Write one file or, for a large model, shards and their index."""
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import, and loading never needs it

    sizes = {name: view.shape.numel() * dtypes[name].itemsize for name, view in views.items()}
    shards = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    for file, names in shards.filename_to_tensors.items():
        layout = {name: torch.empty(views[name].shape, dtype=dtypes[name], device="meta") for name in names}
        write_file(folder / file, layout, lambda name: in_memory(views[name].contiguous()))
    if shards.is_sharded:
        write_json(folder / INDEX, {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename})


def _table(net: Any, family: Family, stored: Mapping[str, tuple[int, ...]]) -> dict[str, View]:
    """Views of every weight but the head."""
    views = flatten(family.table(net), stored)
    ours = sum(value.numel() for key, value in net.state_dict().items() if key != "head.weight")
    if (mapped := sum(view.shape.numel() for view in views.values())) != ours:
        raise ZooError(f"The key table of {family.name} has names for {mapped:,} of this model's {ours:,} numbers.")
    return views


def is_tied(net: Any) -> bool:
    return net.head.weight is net.embedding.weight
