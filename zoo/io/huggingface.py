"""Building our model from a Hugging Face folder or hub name."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from zoo.components.roles import Decoder
from zoo.data.tokenizers import LibraryTokenizer, Tokenizer
from zoo.errors import ZooError
from zoo.files import read_json
from zoo.hub import fetch
from zoo.io.families import FAMILIES, Family, their_keys
from zoo.models.build import build_with_weights, skeleton
from zoo.registry import Description, describe


def read(source: str) -> tuple[Decoder, Tokenizer]:
    config = read_json(_need(source, "config.json"))
    try:
        if config.get("model_type") not in FAMILIES:
            raise ZooError(f"the family {config.get('model_type')!r} is not supported, only {' and '.join(FAMILIES)}.")
        if config.get("quantization_config"):
            raise ZooError("quantization_config is not supported. Use the model's unquantised weights.")
        family = FAMILIES[config["model_type"]]
        description = describe(family.to_model(config))
    except ZooError as error:
        raise ZooError(f"{source}: {error}") from None
    except KeyError as error:
        raise ZooError(f"{source}: config.json lacks {error}.") from None
    except (TypeError, AttributeError) as error:
        raise ZooError(f"{source}: config.json holds a value of the wrong type ({error}).") from None
    tokenizer = LibraryTokenizer.open(source, keep_start=True)
    if tokenizer.vocab_size > (rows := description["init_args"]["vocab_size"]):
        raise ZooError(f"{source}: the tokenizer has {tokenizer.vocab_size} ids, but the model only {rows}.")
    return build_with_weights(description, _our_weights(source, family, description)), tokenizer


def _need(source: str, name: str) -> Path:
    if file := fetch(source, name):
        return file
    raise ZooError(f"{source} has no {name}." + (" Only safetensors weights are read." if "safet" in name else ""))


def _tensors(source: str) -> dict[str, Tensor]:
    names = ["model.safetensors"]
    if not fetch(source, names[0]) and (index := fetch(source, "model.safetensors.index.json")):
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    tensors: dict[str, Tensor] = {}
    for name in names:
        try:
            tensors |= load_file(_need(source, name))
        except SafetensorError as error:
            raise ZooError(f"{source}: {name} is damaged ({error}). Copy or download it again.") from None
    return tensors


def _our_weights(source: str, family: Family, description: Description) -> dict[str, Tensor]:
    theirs = {key.removeprefix(family.prefix): value for key, value in _tensors(source).items()}
    if description["init_args"]["tie_head"]:  # the file holds either or both
        pair = [their_keys(family, key)[0] for key in ("embedding.weight", "head.weight")]
        present = [theirs[key] for key in pair if key in theirs]
        if len(present) == 2 and not torch.equal(*present):
            raise ZooError(f"{source}: tie_word_embeddings is true, but the head differs from the embedding.")
        theirs |= dict.fromkeys(pair, present[0]) if present else {}

    weights = {}
    for key in skeleton(description).state_dict():
        names = their_keys(family, key)
        if missing := [name for name in names if name not in theirs]:
            raise ZooError(f"{source} lacks the weight {missing[0]}, which its config.json calls for.")
        parts = [theirs.pop(name) for name in names]
        value = parts[0] if len(parts) == 1 else torch.cat(parts)
        weights[key] = value.t() if family.transposed and key.startswith("blocks.") else value
    if unknown := [key for key in theirs if not key.endswith(family.stale)]:
        raise ZooError(f"{source} holds the weight {unknown[0]}, for which a {family.architecture} has no place.")
    return weights
