"""A checkpoint as a folder: a safetensors file from each rank, and all else as JSON. docs/formats.md describes it."""

import json
import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zoo.deferred import from_rows
from zoo.errors import DamagedCheckpoint, ZooError, on_all_ranks
from zoo.files import link_or_copy, replacing, sync
from zoo.hashing import fingerprint
from zoo.io.tensor_files import DTYPE_NAMES, DTYPES, read_rows, write_file
from zoo.optim.shards import full_tensor, is_first_copy, is_sharded, is_sharded_by_rows, local, own_rows

FORMAT = 1
INDEX = "checkpoint.json"

_COLLECTIONS = {"tuple": tuple, "set": set, "bytes": bytes}


def is_folder_of_shards(path: Path) -> bool:
    return path.is_dir() and ((path / INDEX).exists() or any(path.glob("rank-*.safetensors")))


class Staged:
    """A copy, in host memory, of all that this rank writes of a checkpoint. Every rank must make one.

    Training may go on as soon as it is made.
    """

    def __init__(self, checkpoint: dict[str, Any], rank: int) -> None:
        self.rank = rank
        self.tensors: dict[str, Tensor] = {}
        self.rows: dict[str, tuple[int, int]] = {}  # the range that this rank holds of each sharded tensor
        self._seen: dict[Any, tuple[str, Tensor]] = {}  # by their place in memory, so a tied weight is written once
        self._names: set[str] = set()
        self.contents = self._encode(checkpoint, "")
        self._seen.clear()

    def _encode(self, value: Any, name: str) -> Any:
        """The value in JSON's types. Whatever JSON lacks becomes an object whose first key says what it is."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor) and value.dtype in DTYPE_NAMES and value.layout is torch.strided:
            return self._add(value.detach(), name.removeprefix("/"))
        if isinstance(value, Mapping):
            pairs = [[self._encode(key, name), self._encode(item, f"{name}/{key}")] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set | bytes):
            items = [self._encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            return next(({kind: items} for kind, cls in _COLLECTIONS.items() if isinstance(value, cls)), items)
        if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
            return {"dtype": DTYPE_NAMES[value]}
        raise ZooError(f"Could not save {name.removeprefix('/')}: it is a {type(value).__name__}, not plain data.")

    def _add(self, tensor: Tensor, name: str) -> dict[str, Any]:
        tensor = tensor if is_sharded_by_rows(tensor) else full_tensor(tensor)
        mine = local(tensor)
        while name in self._names:  # the keys 0 and "0" give the same name
            name += "'"
        self._names.add(name)
        if mine.numel():
            name, _ = self._seen.setdefault((mine.data_ptr(), mine.shape, mine.stride(), mine.dtype), (name, mine))
        is_mine = mine.numel() and is_first_copy(tensor) if is_sharded(tensor) else self.rank == 0
        if is_mine and name not in self.tensors:
            self.tensors[name] = mine.to("cpu", copy=True)
            if is_sharded(tensor):
                self.rows[name] = own_rows(tensor).start, own_rows(tensor).stop
        if is_sharded(tensor):
            return {"sharded": name, "shape": list(tensor.shape), "dtype": DTYPE_NAMES[tensor.dtype]}
        return {"tensor": name}

    def write(self, paths: list[Path], keep_old_as: Path | None, all_gather: Callable[[Any], list[Any]]) -> None:
        """Replace each of the paths in turn, once all ranks have written. Every rank must call this.

        Args:
            paths: They share their files, where the file system has links.
            keep_old_as: A new name for the checkpoint that the last path holds now.
            all_gather: Gives each rank's value to all of them.
        """
        is_first = self.rank == 0

        def together(work: Callable[[], Any]) -> list[Any]:
            """Each rank's result of `work`. If it fails on any rank, all of them raise."""
            try:
                outcome: tuple[Any, str | None] = work(), None
            except Exception as error:  # the other ranks would wait for this one
                reason = getattr(error, "strerror", None) or error
                outcome = None, str(error) if isinstance(error, ZooError) else f"Could not write {paths[-1]}: {reason}."
            results, errors = zip(*all_gather(outcome), strict=True)
            with on_all_ranks():
                if any(errors):
                    raise ZooError(next(filter(None, errors)))
            return list(results)

        def make_folders() -> list[Path]:
            kept = [keep_old_as, *[None] * (len(paths) - 1)]
            folders = [stack.enter_context(replacing(*pair)) for pair in zip(reversed(paths), kept, strict=True)]
            for folder in folders:
                folder.mkdir()
            return folders

        def finish(files: list[dict[str, Any]]) -> None:
            index = {"format": FORMAT, "files": files, "contents": self.contents}
            index["checksum"] = fingerprint(json.loads(json.dumps(index)))
            for folder in folders:
                (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")
            stack.close()

        with ExitStack() as stack:
            folders = together(lambda: make_folders() if is_first else None)[0]
            files = together(lambda: self._write_own_file(folders))
            together(lambda: finish(files) if is_first else None)

    def _write_own_file(self, folders: list[Path]) -> dict[str, Any]:
        """The file's name is never used again, so a reader cannot mix the files of two checkpoints."""
        name = f"rank-{self.rank:05}-{secrets.token_hex(4)}.safetensors"
        checksum = write_file(file := folders[0] / name, self.tensors, self.tensors.__getitem__)
        self.tensors = {}
        for folder in folders:
            if folder != file.parent:
                link_or_copy(file, folder / name)
            sync(folder / name)
        return {"name": name, "bytes": file.stat().st_size, "crc32": checksum, "rows": self.rows}


def read(folder: Path) -> dict[str, Any]:
    """The checkpoint. What was sharded is deferred, and is read from the files when it is used."""
    index = _index(folder)
    files = [(folder / file["name"], file["rows"]) for file in index["files"]]

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        if not isinstance(value, dict):
            return value
        kind, content = next(iter(value.items()))
        if kind == "sharded":
            shape, dtype = value["shape"], DTYPES[value["dtype"]]
            return from_rows(shape, dtype, partial(_join_rows, files, content, shape, dtype))
        if kind == "tensor":
            return first_file.get_tensor(content).clone()
        if kind in ("dict", "counter"):
            return (dict if kind == "dict" else Counter)(dict(decode(content)))
        return DTYPES[content] if kind == "dtype" else _COLLECTIONS[kind](decode(content))

    try:
        with safe_open(files[0][0], "pt") as first_file:
            return decode(index["contents"])
    except SafetensorError:
        raise DamagedCheckpoint(folder) from None


def verify(folder: Path, share: slice) -> None:
    """Compare a share of the ranks' files with their checksums."""
    for file in _index(folder)["files"][share]:
        checksum = 0
        with (folder / file["name"]).open("rb") as stream:
            while chunk := stream.read(2**22):
                checksum = zlib.crc32(chunk, checksum)
        if checksum != file["crc32"]:
            raise DamagedCheckpoint(folder)


def _index(folder: Path) -> dict[str, Any]:
    """The folder's INDEX, if it is intact and each file that it lists has the right size."""
    try:
        index = _parse_index((folder / INDEX).read_bytes())
        version = index["format"]
        sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
        is_whole = version > FORMAT or all(sizes[file["name"]] == file["bytes"] for file in index["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(folder) from None
    if version > FORMAT:
        raise ZooError(f"{folder} has format version {version}, and this zoo reads up to {FORMAT}. Upgrade zoo.")
    if not is_whole:
        raise DamagedCheckpoint(folder)
    return index


@lru_cache(maxsize=1)  # a run that resumes reads it several times, and it grows with the ranks times the tensors
def _parse_index(text: bytes) -> dict[str, Any]:
    index = json.loads(text)
    if index.pop("checksum") != fingerprint(index):
        raise ValueError("The checksum differs.")
    return index


def _join_rows(
    files: list[tuple[Path, dict[str, Any]]], name: str, shape: list[int], dtype: torch.dtype, first: int, end: int
) -> Tensor:
    rows = torch.empty(end - first, *shape[1:], dtype=dtype)
    for path, held in files:
        start, stop = held.get(name, (0, 0))
        if (low := max(first, start)) < (high := min(end, stop)):
            try:
                rows[low - first : high - first] = read_rows(path, name, low - start, high - start)
            except FileNotFoundError:
                raise ZooError(f"{path.parent} was replaced while it was read. Try again, or use a copy.") from None
    return rows
