"""Writing a model as a Hugging Face folder, exactly or not at all."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError, require_choice
from zoo.files import atomic, local_path, write_json
from zoo.io import remote
from zoo.io.dtypes import float_dtype
from zoo.io.families import FAMILIES
from zoo.io.families.family import Config, Family
from zoo.io.families.options import differences, options_of
from zoo.io.tokenizer_export import IMPOSED_PATTERNS, is_qwen_tokenizer, token_ids, write_tokenizer
from zoo.io.weights import is_tied, write_weights
from zoo.models.build import require_matches_description, skeleton
from zoo.models.lora import require_no_adapters


class _Conversion(NamedTuple):
    family: Family
    config: Config
    net: Decoder  # as the family builds it
    lost: list[str]  # our options that the family cannot express
    n_differences: int  # also counts harmless ones: the biases and gains that only the family has


def export(
    net: Decoder,
    tokenizer: Tokenizer,
    folder: str | Path,
    *,
    dtype: torch.dtype | str = torch.float32,
    family: str | None = None,
    remote_code: bool = False,
) -> str:
    """Write weights, config and tokenizer into a new or empty folder that transformers opens. Returns the family.

    Args:
        net: A GPT that some family expresses exactly, or with `remote_code` any model.
        tokenizer: Its tokenizer.
        folder: Where to write.
        dtype: The dtype of the written weights.
        family: The `model_type`, where several would do; by default the one that it was read as, or the plainest.
        remote_code: Whether a model that no family expresses is written too, as the `model_type` "zoo".
    """
    dtype, target = float_dtype(dtype), new_folder(folder)
    require_no_adapters(net)
    require_matches_description(net, hooks_count=True)
    require_finite(net, dtype)
    try:
        theirs = convert(net, tokenizer, family)
        config = {"model_type": theirs.family.name, "architectures": [theirs.family.architecture], **theirs.config}
    except ZooError as error:
        if family or not remote_code:
            advice = "" if family else "\nWith --remote_code, any model exports, and opens where zoo is installed."
            raise ZooError(f"{error}{advice}") from None
        theirs, config = None, remote.config_of(net, getattr(net, "vocab_size", tokenizer.vocab_size))
    stored = {"dtype": str(dtype).removeprefix("torch.")}

    with atomic(target) as partial:
        partial.mkdir()
        write_json(partial / "config.json", config | token_ids(tokenizer) | stored)
        if theirs:
            write_weights(theirs.net, theirs.family, partial, dtype)
        else:
            remote.write_model(net, config, partial, dtype)
        write_tokenizer(tokenizer, partial, config["model_type"], config["vocab_size"], net.context_length)
    return config["model_type"]


def new_folder(folder: str | Path) -> Path:
    target = local_path(folder).resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ZooError(f"{folder} already exists. Name a new or empty folder.")
    if target == Path.cwd():  # which the finished folder would replace
        raise ZooError("The export cannot go into the current folder. Name a new one.")
    return target


@torch.no_grad()
def require_finite(net: Decoder, dtype: torch.dtype) -> None:
    """Refuse weights that are not finite in `dtype`. A buffer may hold minus infinity, as a mask does."""
    for name, tensor in net.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.numel():
            lowest, highest = (extreme.cpu().to(dtype).item() for extreme in tensor.aminmax())
            if math.isnan(highest):
                raise ZooError(f"The weight {name} holds NaN, so the model cannot be exported.")
            if highest == math.inf or (lowest == -math.inf and isinstance(tensor, nn.Parameter)):
                advice = " Export with --dtype bfloat16 or float32." if dtype is torch.float16 else ""
                raise ZooError(f"The weight {name} overflows {dtype}.{advice}")


def convert(net: Decoder, tokenizer: Tokenizer, name: str | None) -> _Conversion:
    """The model as a family has it, sharing its weights. By default: the family it was read from, or the nearest."""
    if name is not None:
        require_choice("The family", name, FAMILIES)
    families = [FAMILIES[name]] if name else sorted(FAMILIES.values(), key=lambda family: family.name != net.family)
    ours, attempts = options_of(net), []
    for family in families:
        # Write the family's config and read it back: what then differs is what the family cannot express.
        try:
            config = family.to_config(ours)
            theirs = skeleton(family.describe(config))
        except (ValueError, TypeError, LookupError, ArithmeticError):  # the model is far from anything in this family
            continue
        found = differences(ours, options_of(theirs), family.irrelevant)
        lost = [f"{one.key} = {one.ours}" for one in found if not one.is_harmless]
        if family.name in IMPOSED_PATTERNS and not is_qwen_tokenizer(tokenizer, IMPOSED_PATTERNS[family.name]):
            lost.append("this tokenizer: transformers would normalise and split text as Qwen's does")
        attempts.append(_Conversion(family, config, theirs, lost, len(found)))
        if not found and not lost:
            break
    attempts.sort(key=lambda attempt: (len(attempt.lost), attempt.n_differences))
    if not attempts or attempts[0].lost:
        reasons = [f"\n  {one.family.name} cannot have {', '.join(one.lost)}" for one in attempts[:3]]
        if any(layer != ours.layers[0] for layer in ours.layers):
            reasons.append("\nIts blocks differ between layers, which a family allows only in its own way.")
        subject = f"The family {name} cannot" if name else "No Hugging Face family can"
        raise ZooError(f"{subject} express this model{':' if reasons else '.'}{''.join(reasons)}")
    share_weights(net, attempts[0].net)
    return attempts[0]


def share_weights(net: Decoder, theirs: Any) -> None:
    """Give a skeleton our weights. A bias that we lack becomes zeros, and a gain ones."""
    ours = {canonical(key): value for key, value in net.state_dict().items()}
    device, weights = ours["head.weight"].device, {}
    for key, blank in theirs.state_dict().items():
        if canonical(key) in ours:
            weights[key] = ours.pop(canonical(key))
        else:
            weights[key] = torch.full(blank.shape, 0.0 if key.endswith("bias") else 1.0, device=device)
    if ours:
        raise ZooError(f"The nearest family has no place for the weight {min(ours)}.")
    was_tied = is_tied(theirs)
    theirs.load_state_dict(weights, assign=True)
    if was_tied:  # assigning has untied them
        theirs.head.weight = theirs.embedding.weight


def canonical(key: str) -> str:
    """MultiHeadAttention's weights under the names of GroupedQueryAttention's."""
    return re.sub(r"\.in_proj_(weight|bias)$", r".qkv_proj.\1", key)
