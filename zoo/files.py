"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.errors import ZooError


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` at which to write a file or a flat folder; then sync it and rename it into place."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        yield partial
        for path in [*partial.glob("*"), partial]:
            _sync(path)
        partial.replace(target)
        _sync(target.parent)
    except OSError as error:
        raise ZooError(f"Could not write {target}: {error.strerror or error}.") from error
    finally:
        _remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ZooError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ZooError(f"{path} must hold a JSON object.")
    return value


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
