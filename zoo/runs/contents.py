"""Hashes of the contents of Python objects. Equal contents give the same hash in every process."""

import argparse
import hashlib
import inspect
import json
import logging
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.deferred import in_memory
from zoo.hashing import fingerprint
from zoo.kernels.tracing import has_values
from zoo.optim.shards import full_tensor
from zoo.users_code import code_hash, is_users

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_WITHOUT_CONTENT = (ModuleType, logging.Logger, argparse.ArgumentParser, torch.device)
_GENERATORS = (torch.Generator, np.random.RandomState, random.Random)  # often seeded by the clock


def tensor_hash(tensor: Tensor) -> str:
    """A hash of the shape, the dtype and every value. For a sharded tensor, every rank must call this."""
    if not has_values(tensor):  # as in `zoo plan`
        return ""
    values = in_memory(full_tensor(tensor)).detach().to_dense().cpu().contiguous().flatten()
    digest = hashlib.sha256(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    digest.update(values.view(torch.uint8).numpy().data if values.numel() else b"")
    return digest.hexdigest()[:16]


def weights_hash(state: Mapping[str, Any]) -> str:
    """A hash of every tensor in a `state_dict`."""
    return fingerprint({name: tensor_hash(value) for name, value in state.items() if isinstance(value, Tensor)})


def is_plain(value: Any) -> bool:
    """Whether JSON and YAML can hold a value as it is."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


class Contents:
    """Hashes an object and everything that it refers to, and collects the user's classes and functions in `code`.

    An object with a method `identity()` is hashed by what that returns. With `reads_files`, a path is hashed by the
    bytes of its file or folder, so that data may be moved but not changed.
    """

    def __init__(self, reads_files: bool = False, ignored: tuple[type, ...] = ()) -> None:
        self.reads_files, self.ignored = reads_files, ignored
        self.code: dict[Callable[..., Any], str] = {}  # with their hashes: a data set may have a million of one class
        self.counted_elsewhere: set[int] = set()  # the ids of objects to skip
        self._file_hashes: dict[Path, bytes] = {}

    def summary(self, value: Any) -> Any:
        """The value itself if it is short and plain, so that messages can show it. Otherwise its hash."""
        value = self._as_path(value)
        is_short = is_plain(value) and len(str(value)) <= 80
        return json.loads(json.dumps(value)) if is_short and not self._names_files(value) else self.hash(value)

    def hash(self, value: Any) -> str:
        digest, queue, seen = hashlib.sha256(), [value], dict[int, tuple[int, Any]]()
        while queue:
            item = queue.pop()
            if isinstance(item, str | PurePath) and self._names_files(item):
                digest.update(self._hash_files(Path(item)))
            elif item is None or isinstance(item, int | float | complex | str | bytes | range | Enum | PurePath):
                digest.update(f"{item!r},".encode())
            elif id(item) in seen:
                digest.update(f"again {seen[id(item)][0]},".encode())
            else:
                seen[id(item)] = len(seen), item  # kept alive, so that no other object gets its id
                label, *parts = self._label_and_parts(item)
                digest.update(f"{label}/{len(parts)},".encode())
                queue += parts
        return digest.hexdigest()[:16]

    def _label_and_parts(self, value: Any) -> Iterator[Any]:
        """A label for an object, and then the objects in it."""
        kind = type(value)
        if isinstance(value, self.ignored + _WITHOUT_CONTENT + _GENERATORS) or id(value) in self.counted_elsewhere:
            yield "ignored"
        elif isinstance(value, Tensor):
            yield "lazy" if nn.parameter.is_lazy(value) or value.is_meta else tensor_hash(value)
        elif isinstance(value, np.ndarray | np.generic):
            yield f"{value.shape} {value.dtype}"
            if value.dtype.hasobject:
                yield value.tolist()
            else:
                yield hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).hexdigest()
        elif isinstance(value, np.random.Generator):  # ignore a seed that came from the system, which has 128 bits
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            yield from ("generator", None if isinstance(seed, int) and seed >= 2**64 else seed)
        elif hasattr(kind, "backend_tokenizer"):  # from transformers; each call changes its padding and truncation
            yield from (
                value.padding_side,
                json.loads(value.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0},
            )
        elif isinstance(value, torch.dtype | np.dtype):
            yield str(value)
        elif inspect.isclass(value) or inspect.isroutine(value):
            yield self._name(value)
            yield from _captured_by(value)
        elif isinstance(value, partial):
            yield from ("partial", value.func, value.args, value.keywords)
        elif callable(getattr(kind, "identity", None)):
            yield from (self._name(kind), value.identity())
        elif isinstance(getattr(value, "_fingerprint", None), str):  # a data set of Hugging Face's
            yield value._fingerprint
        elif isinstance(value, Mapping):
            yield "mapping"
            for key, item in value.items():  # Lightning gives each callback that it has run the model's `log`
                if not (inspect.ismethod(item) and isinstance(item.__self__, self.ignored)):
                    yield from (key, item)
        elif isinstance(value, list | tuple):
            yield from ("list", *value)
        elif isinstance(value, set | frozenset):
            yield from ("set", *sorted(map(self.hash, value)))
        else:
            yield self._name(kind)
            for part in _state_of(value):
                yield {name: self._as_path(item) for name, item in part.items()} if type(part) is dict else part

    def _as_path(self, setting: Any) -> Any:
        return Path(setting) if self.reads_files and isinstance(setting, str) and _is_data(setting) else setting

    def _names_files(self, value: Any) -> bool:
        """A string in a list may be a word of a text, so it is taken for a path only if it names a file with a dot."""
        if not self.reads_files:
            return False
        if isinstance(value, str):
            return "." in value and len(value) < 1024 and os.path.isfile(value)  # noqa: PTH113
        if isinstance(value, list | tuple):
            return any(map(self._names_files, value))
        return isinstance(value, PurePath) and _is_data(value)

    def _hash_files(self, path: Path) -> bytes:
        digest = hashlib.sha256()
        runs = [record.parent for record in path.rglob("run.json")]
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path)
            is_hidden = any(part.startswith((".", "__pycache__")) for part in name.parts)
            if file.is_file() and not is_hidden and not any(map(file.is_relative_to, runs)):
                if file not in self._file_hashes:
                    with file.open("rb") as stream:
                        self._file_hashes[file] = hashlib.file_digest(stream, "sha256").digest()
                digest.update(name.as_posix().encode() + self._file_hashes[file])
        return digest.digest()

    def _name(self, code: Callable[..., Any]) -> str:
        code = getattr(code, "__func__", code)
        if (inspect.isclass(code) or inspect.isfunction(code)) and is_users(code):
            if code not in self.code:
                self.code[code] = code_hash(code)
            return self.code[code]
        return getattr(code, "__qualname__", type(code).__name__)


def _captured_by(code: Any) -> Iterator[Any]:
    """The object of a method; the defaults and enclosed values of a user's function."""
    if inspect.ismethod(code):
        yield code.__self__
    elif inspect.isfunction(code) and is_users(code):
        yield from (code.__defaults__, code.__kwdefaults__, inspect.getclosurevars(code).nonlocals)


def _state_of(value: Any) -> list[Any]:
    """What pickle would store of an object. Open files, locks and generators hold nothing that could be hashed."""
    if isinstance(value, nn.Module):
        return [{name: item for name, item in vars(value).items() if name not in _MODULE_INTERNALS}]
    try:
        _, *state = value.__reduce_ex__(4)
    except Exception:  # each library refuses in its own way
        return [getattr(value, "__dict__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _is_data(name: str | PurePath) -> bool:
    """Whether this is a file or a folder, other than one that holds the working directory."""
    try:
        path = Path(name)
        if not path.is_dir():
            return path.is_file()
        return not Path.cwd().is_relative_to(path.resolve())
    except (OSError, ValueError):
        return False
