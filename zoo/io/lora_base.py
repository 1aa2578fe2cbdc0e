"""The model that a LoRA or DPO run starts from: its source, whether it is unchanged, and the run's copy of it."""

import shutil
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from zoo.components.roles import Decoder
from zoo.deferred import has_deferred_weights, in_memory
from zoo.errors import ZooError
from zoo.files import atomic, link_or_copy
from zoo.hashing import fingerprint
from zoo.io.peft.folder import BASE
from zoo.kernels.int8 import Int8Matrix
from zoo.kernels.tracing import has_values


@dataclass
class ModelSource:
    """What `zoo.load` read a net from."""

    location: str  # an absolute path, or a hub name with its commit
    as_given: str
    loaded_as: str  # a dtype's name
    path: Path  # the checkpoint, or the folder of Hugging Face files
    stamps: dict[Path, tuple[int, int]]  # of the files, as they were when they were read
    base: "ModelSource | None" = None  # that of a LoRA run or a PEFT adapter
    fingerprint: str = ""  # of the weights, which shows whether they were edited since
    is_base: bool = False  # whether checkpoints leave these weights out
    is_peft_adapter: bool = False


def stamps(files: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """The size and time of each file that is still there."""
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()}


def require_unchanged(source: ModelSource) -> None:
    if stamps(source.stamps) != source.stamps:
        raise ZooError(f"{source.as_given} has changed on disk since it was loaded. Load it again.")


def record_base(net: Decoder) -> dict[str, Any]:
    """Mark a net as a base that checkpoints leave out, and return what they say of it."""
    net.source = source = replace(net.source, fingerprint=weights_fingerprint(net), is_base=True)
    return {
        "source": source.location,
        "as_given": source.as_given,
        "loaded_as": source.loaded_as,
        "dtype": str(next(net.parameters()).dtype).removeprefix("torch."),
        "fingerprint": source.fingerprint,
    }


def keep_base(net: Decoder, folder: Path) -> Path | None:
    """Put the files of a net that `record_base` has marked into the run folder, and return the copy."""
    if net.source and net.source.is_base:
        return _keep(net.source, folder / "base")
    if any(isinstance(weight, Int8Matrix) for weight in net.parameters()):
        raise ZooError("8-bit weights cannot be trained. Set lora, or load the model in another dtype.")
    return None


def _keep(source: ModelSource, home: Path) -> Path:
    if source.base and not source.is_peft_adapter:
        _keep(source.base, home)
    if kept := _kept_in(home, source.fingerprint):
        return kept
    target = home / f"{source.fingerprint}{'' if source.path.is_dir() else '.ckpt'}"
    with atomic(target) as partial:
        _copy_files(source, partial)
        if source.base and source.is_peft_adapter:
            _copy_files(source.base, partial / BASE)
    return target


def _copy_files(source: ModelSource, target: Path) -> None:
    for file in filter(Path.exists, source.stamps):
        copy = target / file.relative_to(source.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Settings are always copied, since programs and editors overwrite those in place.
        (shutil.copyfile if file.suffix in (".json", ".jinja") else link_or_copy)(file, copy)
    require_unchanged(source)


def _kept_in(home: Path, name: str) -> Path | None:
    return next((path for path in (home / name, home / f"{name}.ckpt") if path.exists()), None)


def find_base(base: dict[str, Any], checkpoint: Path) -> str:
    """Where a checkpoint's base is now: in its run folder, where it was, or else at the path that was typed."""
    for folder in checkpoint.resolve().parents:
        if kept := _kept_in(folder / "base", base["fingerprint"]):
            return str(kept)
    has_moved = not Path(base["source"]).exists() and Path(base["as_given"]).expanduser().exists()
    return base["as_given"] if has_moved else base["source"]


def weights_fingerprint(net: Decoder) -> str:
    """A hash of every bit of the parameters."""

    def checksum(weight: torch.Tensor) -> int:
        if not has_values(weight):  # as in `zoo plan`
            return 0
        return zlib.crc32(in_memory(weight).detach().cpu().flatten().view(torch.uint8).numpy().data)

    # Every `zoo.load` waits for this. Deferred weights are made one at a time.
    with ThreadPoolExecutor(1 if has_deferred_weights(net) else torch.get_num_threads()) as threads:
        return fingerprint(list(threads.map(checksum, [weight for _, weight in sorted(net.named_parameters())])))
