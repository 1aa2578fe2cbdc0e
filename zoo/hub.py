"""Files of a Hugging Face model, from a local folder or from the hub. A hub name may end in `@revision`."""

import re
import time
import warnings
from contextlib import suppress
from pathlib import Path

from zoo.errors import ZooError
from zoo.files import local_path

_TIMEOUT = 3.0  # seconds to wait for the hub, where the cache can stand in for it
_PAUSE = 30.0  # seconds for which a hub that kept us waiting is not asked again
_silent_until = 0.0

_UNREACHABLE = "the hub cannot be reached. Check the network, or name a folder that holds the model."
_GATED = "Accept its terms on huggingface.co, then run `hf auth login` with a token that may read gated models."


def fetch(source: str, name: str) -> Path | None:
    """The local path of one of a model's files, downloaded if need be, or None if the model has no such file."""
    folder = local_path(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    repo, revision = _repo_and_revision(source)
    if folder.suffix in (".ckpt", ".json") or len(Path(repo).parts) > 2 or source.startswith((".", "/", "runs/")):
        raise ZooError(f"{source} does not exist.")
    is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")  # whose files never change
    if (cached := _in_cache(source, name)) and (is_commit or _failure(source, name)):
        return Path(cached) if isinstance(cached, str) else None
    return _download(source, name)


def fetch_optional(source: str, names: list[str]) -> dict[str, Path | None]:
    """Files that a tokenizer may lack. A model that was cached without them still opens when the hub fails."""
    reason = None if all(_in_cache(source, name) for name in names) else _why_cache_only(source)
    paths = {}
    for name in [name for name in names if not reason or _in_cache(source, name)]:
        try:
            paths[name] = fetch(source, name)
        except ZooError as error:
            reason = _reason(error.__context__)
    if missing := [name for name in names if name not in paths]:
        warnings.warn(f"Going on without any {', '.join(missing)} of {source}: {reason}", stacklevel=2)
    return paths


def is_cached(source: str, name: str) -> bool:
    return isinstance(_in_cache(source, name), str)


def has_file(source: str, name: str) -> bool:
    """Whether a model has a file that most lack. One that was cached without it still opens when the hub fails."""
    if not local_path(source).is_dir() and not _in_cache(source, name):
        if _why_cache_only(source):
            return False
        if _failure(source, name):
            fetch(source, "config.json")  # so that a fault is reported for the file that users know
    return fetch(source, name) is not None


def pin(source: str, name: str = "config.json") -> tuple[str, Path]:
    """A name that always means this very model (an absolute path, or `name@commit`), and the folder of its files."""
    if not (config := fetch(source, name)):
        raise ZooError(f"{source} has no {name}.")
    folder = config.parent.resolve()
    if local_path(source).is_dir():
        return str(folder), folder
    return f"{_repo_and_revision(source)[0]}@{folder.name}", folder  # the hub's cache names the folder by its commit


def names_in(source: str, subfolder: str) -> list[str]:
    """The files in a model's subfolder, by the names that `fetch` takes. Without the hub, those that are cached."""
    folder = Path(source)
    if not folder.is_dir():
        if not _why_cache_only(source) and (names := _listing(source)):
            return [name for name in names if name.startswith(f"{subfolder}/")]
        folder = (fetch(source, "tokenizer.json") or folder).parent
    return [f"{subfolder}/{file.name}" for file in sorted(folder.glob(f"{subfolder}/*"))]


def _download(source: str, name: str) -> Path | None:
    """The client tries again for about 23 s if the hub fails, and waits out a rate limit."""
    from huggingface_hub import errors, hf_hub_download  # slow to import, and local models never need it

    repo, revision = _repo_and_revision(source)
    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except errors.GatedRepoError:
        raise ZooError(f"{source} is gated. {_GATED}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise ZooError(
            f"{source} is neither a path here nor a model on the hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        if isinstance(error, errors.RemoteEntryNotFoundError) or _is_absent(source, name, _status(error)):
            return None
        raise ZooError(f"{source} is no path here, its {name} is not cached, and {_reason(error)}") from None
    except Exception as error:  # the hub's versions use different HTTP libraries, each with errors of its own
        raise ZooError(f"Could not download {name} of {source}: {error}") from None


def _is_absent(source: str, name: str, status: int | None) -> bool:
    """Whether the model is known to lack a file, although the hub did not say so."""
    from huggingface_hub import constants

    if is_cached(source, f"{name}.index.json"):  # the weights are in shards
        return True
    if status and (names := _listing(source)):  # a mirror may not mark a file as absent, but it lists the others
        return name not in names
    # HF_HUB_OFFLINE says that the cache is whole. Even then, the file that names end-of-text must be there.
    return constants.HF_HUB_OFFLINE and is_cached(source, "config.json") and name != "tokenizer_config.json"


def _why_cache_only(source: str) -> str | None:
    """Why the hub fails for a model that was opened before. None if it works, or if the model is not cached."""
    if not is_cached(source, "tokenizer.json"):  # which is fetched after the tokenizer's other files
        return None

    from huggingface_hub import constants

    return None if constants.HF_HUB_OFFLINE else _failure(source, "tokenizer.json")


def _failure(source: str, name: str) -> str | None:
    """Ask the hub about a file, once and briefly. None if it answers as it should."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    global _silent_until
    if (start := time.monotonic()) < _silent_until:
        return _UNREACHABLE
    repo, revision = _repo_and_revision(source)
    try:
        with suppress(errors.EntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(repo, name, revision=revision), timeout=_TIMEOUT)
    except Exception as error:  # as in `_download`
        if time.monotonic() - start >= _TIMEOUT:
            _silent_until = time.monotonic() + _PAUSE
        return _reason(error)
    return None


def _reason(error: BaseException | None) -> str:
    status = _status(error)
    if status == 429:
        return "the hub's rate limit is reached. Wait a few minutes; `hf auth login` raises the limit."
    if status in (401, 403):
        return f"the hub denies access (status {status}), as it does for a gated or private model. {_GATED}"
    return f"the hub answers with status {status}." if status else _UNREACHABLE


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The client reports most as a file missing from the cache, with a cause."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _in_cache(source: str, name: str) -> object:
    """The file's path as text, or a mark if the hub has said that there is no such file, or else None."""
    if local_path(source).is_dir():
        return None

    from huggingface_hub import try_to_load_from_cache

    repo, revision = _repo_and_revision(source)
    with suppress(ValueError):  # no valid name, which `_download` reports
        return try_to_load_from_cache(repo, name, revision=revision)
    return None


def _listing(source: str) -> list[str] | None:
    """All files of a model on the hub, or None if the hub does not tell."""
    from huggingface_hub import HfApi

    repo, revision = _repo_and_revision(source)
    with suppress(Exception):  # as in `_download`
        return HfApi().list_repo_files(repo, revision=revision)
    return None


def _repo_and_revision(source: str) -> tuple[str, str | None]:
    repo, _, revision = source.partition("@")
    return repo, revision or None
