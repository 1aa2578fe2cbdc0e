"""Writing files and folders so that a kill or a full disk never leaves half of one, and locking them."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease

from zoo.errors import ZooError

LEASE_SECONDS = 30.0

# How systems say that they cannot lock or sync at all, as opposed to having tried and failed. 524 is Linux's ENOTSUPP.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EINVAL, 524}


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


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that ends with this process, however that ends. If told not to wait, raise TimeoutError instead."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Without flock, the holder keeps renewing a lease. Only watching one for its whole length shows that it ended.
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(folder: Path, if_busy: str) -> Iterator[None]:
    """Make a folder, and hold it against other commands. If one has it, refuse with the message `if_busy`."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock", wait=False))
        except TimeoutError:
            raise ZooError(if_busy) from None
        except OSError as error:
            raise ZooError(f"Could not write to the folder {folder}: {error.strerror}.") from None
        yield


def write_figure(path: Path, figure: Any) -> None:
    """A matplotlib figure, in the format that the path's suffix names."""
    with atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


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
    """Flush to disk, where the system can. Windows syncs no folder, and only files that are open for writing."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR}:
            raise
