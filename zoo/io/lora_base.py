"""The base of a LoRA run: where it came from, and whether it is still the same."""

import zlib
from pathlib import Path
from typing import Any

import torch

from zoo.components.roles import Decoder
from zoo.hashing import fingerprint


def note_source(net: Decoder, source: str | Path) -> None:
    """Remember where a net was loaded from, with enough to tell later whether its weights were edited since."""
    net.source = str(source), _absolute(source), _sums(net)


def source_of(net: Decoder) -> dict[str, Any] | None:
    """Where these very weights can be loaded from again, if anywhere."""
    if net.source is None:
        return None
    given, absolute, sums = net.source
    return {"source": absolute, "as_given": given} if sums == _sums(net) else None


def find_base(base: dict[str, Any]) -> str:
    """Where a checkpoint's base is now. A project that moved as a whole still has it under its relative path."""
    has_moved = not Path(base["source"]).exists() and Path(base["as_given"]).expanduser().exists()
    return base["as_given"] if has_moved else base["source"]


def weights_fingerprint(net: Decoder) -> str:
    """A hash of every bit of the parameters."""
    checksums = []
    for _, weight in sorted(net.named_parameters()):
        checksums.append(zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data))
    return fingerprint(checksums)


def _absolute(source: str | Path) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else str(source)


def _sums(net: Decoder) -> list[float]:
    """Far quicker than the fingerprint, which no `zoo.load` should wait for."""
    return [weight.detach().sum().item() for weight in net.parameters()]
