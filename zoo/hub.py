"""Files of a Hugging Face model, from a local folder or from the hub."""

from pathlib import Path

from zoo.errors import ZooError


def fetch(source: str, name: str) -> Path | None:
    """The local path of one of a model's files, downloaded if need be, or None if the model has no such file."""
    folder = Path(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.suffix in (".ckpt", ".json") or len(folder.parts) > 2 or source.startswith((".", "/", "runs/")):
        raise ZooError(f"{source} does not exist.")

    from huggingface_hub import errors, hf_hub_download  # slow to import, and local models never need it

    try:
        return Path(hf_hub_download(source, name))
    except errors.GatedRepoError:
        raise ZooError(f"{source} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ZooError(f"{source} is neither a path here nor a model on the hub. Check the spelling.") from None
    except errors.LocalEntryNotFoundError:
        if name != "config.json" and _is_cached(source):
            return None
        raise ZooError(f"{source} is no path here, and the hub cannot be reached. Check the network.") from None
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        raise ZooError(f"The hub refused {source} with status {error.response.status_code}.") from None


def _is_cached(source: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(source, "config.json"), str)
