"""The checkpoint: one file, or a folder of shards with the same contents. docs/formats.md describes both."""

import os
import pickle
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer, rebuild
from zoo.errors import DamagedCheckpoint, ZooError
from zoo.files import local_path, replacing
from zoo.io import sharded
from zoo.io.migrations import upgrade_checkpoint
from zoo.registry import PARTS, Description, is_built_in
from zoo.users_code import code_hash

FORMAT = 3

Checkpoint = dict[str, Any]

# A callback's state may keep a tensor of last.ckpt for the whole run, and each save replaces that file.
_CAN_REPLACE_MAPPED_FILES = sys.platform != "win32"


def header(net: Decoder | None, tokenizer: Tokenizer | None) -> Checkpoint:
    """What a Lightning checkpoint needs beyond its weights to open with nothing else at hand.

    A LightningModule of the user's own has no net.
    """
    users_parts = {name: cls for name, cls in PARTS.items() if not is_built_in(cls)}
    used = {type(module) for module in net.modules()} if net is not None else set()
    return {
        "zoo_format": FORMAT,
        "net": None if net is None else description_of(net),
        "family": getattr(net, "family", None),
        "users_parts": list(users_parts),
        "code": {name: code_hash(cls) for name, cls in users_parts.items() if cls in used},
        "tokenizer": tokenizer and tokenizer.describe(),
    }


def write(checkpoint: Checkpoint, path: Path, keep_old_as: Path | None = None) -> None:
    """Replace `path` in one step. The file it replaces can be kept under another name."""
    with replacing(path, keep_old_as) as partial:
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise ZooError(f"Could not write {path}: a callback's state holds {objects[0]}, which is not plain data.")


def verify(path: Path, share: slice = slice(None)) -> None:
    """Compare the tensors with their checksums, which reads them all. Ranks can each take a `share` of the work."""
    if path.is_dir():
        sharded.verify(path, share)
    else:
        _verify_members(path, lambda names: names[share])


def _verify_members(path: Path, choose: Callable[[list[str]], list[str]]) -> None:
    """torch.load does not look at the checksums of its zip file."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in choose(archive.namelist()):
                with archive.open(name) as member:
                    while member.read(2**22):
                        pass
    except (FileNotFoundError, PermissionError) as error:
        raise ZooError(f"Could not read the checkpoint {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        raise DamagedCheckpoint(path) from None


def _read_file(path: Path) -> Any:
    _verify_members(path, lambda names: [name for name in names if "/data/" not in name])  # all but the tensors
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=_CAN_REPLACE_MAPPED_FILES)
    except pickle.UnpicklingError:
        raise ZooError(f"{path} is refused: it holds Python objects, and loading those could run code.") from None
    except RuntimeError:
        raise DamagedCheckpoint(path) from None


def read(path: Path, verified: bool = True) -> Checkpoint:
    """Open a checkpoint on the CPU. This runs no code from it and imports nothing.

    With `verified=False`, no tensor is read or compared with its checksum yet.
    """
    if path.is_dir() and not sharded.is_folder_of_shards(path) and path.suffix != ".ckpt":
        raise ZooError(f"{path} is a folder. Name a checkpoint, such as {path / 'checkpoints/last.ckpt'}.")
    if verified:
        verify(path)
    checkpoint = sharded.read(path) if path.is_dir() else _read_file(path)
    version = checkpoint.get("zoo_format") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ZooError(f"{path} has format version {version}, and this zoo reads up to {FORMAT}. Upgrade zoo.")
    if version not in range(1, FORMAT + 1) or not checkpoint.keys() >= {"net", "tokenizer", "state_dict"}:
        raise ZooError(f"{path} is not a zoo checkpoint: some other program wrote it.")
    return upgrade_checkpoint(checkpoint) | {"path": path}


def consolidate(source: str | Path, file: str | Path) -> None:
    """Write a sharded checkpoint as one ordinary file, which any Lightning program opens. It must fit in memory.

    Example:
        zoo.consolidate("runs/mine", "mine.ckpt")  # or name a checkpoint, such as runs/mine/checkpoints/best.ckpt
    """
    source, file = local_path(source), local_path(file)
    source = next(iter(candidates(source)), source)
    if not sharded.is_folder_of_shards(source):
        raise ZooError(f"{source} is not a sharded checkpoint, which is a folder with a file from each rank.")
    if file.exists():
        raise ZooError(f"{file} already exists. Name a new file.")
    verify(source)
    write(sharded.read(source), file)


def candidates(run: Path) -> list[Path]:
    """A run folder's checkpoints, in the order in which they are tried."""
    paths = [run / "checkpoints" / f"{name}.ckpt" for name in ("last", "previous", "best")]
    return [path for path in paths if path.exists()]


def description_in(checkpoint: Checkpoint) -> Description:
    """The model's description, with each part under the name that it has in the registry now.

    A built-in part is registered as zoo.Name while a user's part has taken its name.
    """
    if not checkpoint.get("net"):
        raise ZooError("This checkpoint describes no zoo model. Open it with its own class's load_from_checkpoint.")
    users_parts = checkpoint["users_parts"]

    def renamed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(renamed, value))
        if not (isinstance(value, dict) and "class_path" in value):
            return value
        name = value["class_path"]
        if name in users_parts and name in PARTS and is_built_in(PARTS[name]):
            raise ZooError(
                f"This model's {name} is not zoo's own. Pass --plugin FILE_OR_MODULE (in Python, import it)."
            )
        if name in checkpoint.get("code", {}) and name in PARTS:
            require_same_code(checkpoint, PARTS[name], checkpoint["code"][name])
        if name not in users_parts:
            name = name.removeprefix("zoo.")
            name = f"zoo.{name}" if f"zoo.{name}" in PARTS else name
        return {"class_path": name, "init_args": {key: renamed(item) for key, item in value["init_args"].items()}}

    return renamed(checkpoint["net"])


def require_same_code(checkpoint: Checkpoint, cls: type, stored: str) -> None:
    """Refuse a class whose hash is not among the `stored` ones."""
    if code_hash(cls) not in stored.split() and not os.environ.get("ZOO_ALLOW_OTHER_CODE"):
        copy = checkpoint["path"].parent.parent / "code"
        source = f"the copy in {copy}" if copy.is_dir() else "the code as it was"
        raise ZooError(
            f"The code of {cls.__name__} is not the code that {checkpoint['path']} was trained with. Use {source}.\n"
            "To run these weights with the changed code on purpose, set ZOO_ALLOW_OTHER_CODE=1."
        )


def tokenizer_in(checkpoint: Checkpoint) -> Tokenizer:
    description_in(checkpoint)
    if checkpoint["tokenizer"] is None:
        raise ZooError("This model was trained with no tokenizer. Open it with LanguageModel.load_from_checkpoint.")
    return rebuild(checkpoint["tokenizer"])


def weights_in(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The net's weights, under their names in the net."""
    return {key.removeprefix("net."): value for key, value in checkpoint["state_dict"].items() if key[:4] == "net."}


def base_in(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What a LoRA checkpoint says of the base that it leaves out. None for a checkpoint that holds all weights."""
    return checkpoint.get("lora", {}).get("base")
