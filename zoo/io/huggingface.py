"""Building our model from a Hugging Face folder or hub name."""

import json
import sys
from pathlib import Path

import torch

from zoo.components.roles import Decoder
from zoo.data.tokenizers import LibraryTokenizer, Tokenizer, rebuild
from zoo.data.tokenizers.settings import FILES, MORE_TEMPLATES
from zoo.errors import ZooError
from zoo.files import read_json
from zoo.io import remote
from zoo.io.families import FAMILIES
from zoo.io.families.family import TEXT_MODELS, Config, Family
from zoo.io.quantised import quantisation_in
from zoo.io.weight_files import weight_files
from zoo.io.weights import StoredWeights
from zoo.models.build import build_empty, require_room, skeleton
from zoo.registry import Description


def read(source: str, folder: Path, dtype: torch.dtype) -> tuple[Decoder, Tokenizer]:
    """`source` and `folder` are what `hub.pin` gives."""
    config = read_json(folder / "config.json")
    if config.get("model_type") == remote.MODEL_TYPE:
        net = remote.read_model(source, config, dtype)
        return net, read_tokenizer(source, getattr(net, "vocab_size", sys.maxsize))
    try:
        family, description = family_and_description(config)
        require_room(description, dtype)  # before any weight is downloaded
    except ZooError as error:
        raise ZooError(f"{source}: {error}") from None
    sizes = description["init_args"]
    tokenizer = read_tokenizer(source, sizes["vocab_size"])
    weights = StoredWeights(source, family, sizes["n_layers"], quantisation_in(config))
    weights.require_fit(skeleton(description))
    net = build_empty(description, dtype)
    weights.copy_into(net)
    net.family = family.name
    return net, tokenizer


def read_description(source: str, folder: Path) -> tuple[Description, Tokenizer]:
    config = read_json(folder / "config.json")
    if config.get("model_type") == remote.MODEL_TYPE:
        description = remote.read_description(source, config)
    else:
        try:
            _, description = family_and_description(config)
        except ZooError as error:
            raise ZooError(f"{source}: {error}") from None
    return description, read_tokenizer(source, description["init_args"].get("vocab_size", sys.maxsize))


def model_files(folder: Path) -> list[Path]:
    """The files of a model's folder that `read` may open."""
    patterns = ["config.json", "tokenizer.json", *FILES, f"{MORE_TEMPLATES}/*.jinja", "*.index.json"]
    return [file for pattern in patterns for file in folder.glob(pattern)] + weight_files(str(folder))


def family_and_description(config: Config) -> tuple[Family, Description]:
    """The family of a config.json, and the description of its language model."""
    try:
        family, text = _text_model(config)
        quantisation_in(config)  # refuses another scheme before any weight is downloaded
        return family, family.describe(text)
    except KeyError as error:
        raise ZooError(f"config.json lacks {error}.") from None
    except ZooError:
        raise
    except (TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise ZooError(f"config.json holds a value of the wrong type or size ({error}).") from None


def _text_model(config: Config) -> tuple[Family, Config]:
    name = config["model_type"]
    if name in FAMILIES:
        return FAMILIES[name], config
    if name in TEXT_MODELS:  # the head belongs to the outer model
        tied = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
        return TEXT_MODELS[name], (config.get("text_config") or {}) | tied
    raise ZooError(f"the family {name!r} is not supported, only {', '.join(sorted(FAMILIES))}.")


def read_tokenizer(source: str, rows: int) -> Tokenizer:
    """The source's tokenizer, less any special token beyond the embedding, such as Gemma 3's for images."""
    tokenizer: Tokenizer = LibraryTokenizer.open(source, keep_start=True)
    size = tokenizer.vocab_size
    if size > rows > tokenizer.end_of_text:
        described = tokenizer.describe()
        parts = json.loads(described["json"])
        parts["added_tokens"] = [one for one in parts["added_tokens"] if one["id"] < rows or not one["special"]]
        tokenizer = rebuild(described | {"json": json.dumps(parts)})
    if tokenizer.vocab_size > rows:
        raise ZooError(f"{source}: the tokenizer has {size} ids, but the model only {rows}.")
    return tokenizer
