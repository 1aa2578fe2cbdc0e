"""A GPT's options with one spelling for each architecture, so that two models can be compared."""

import math
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from zoo import registry
from zoo.components.attention import GroupedQueryAttention, MultiHeadAttention
from zoo.components.feedforward import GatedMLP, SwiGLU
from zoo.components.norms import RMSNorm
from zoo.components.roles import Decoder, Positions, description_of
from zoo.errors import ZooError
from zoo.io.families.family import NetOptions
from zoo.models.gpt import GPT
from zoo.registry import Description, Part, describe, flatten, is_built_in

_TRAINING_ONLY = ("dropout", "init", "activation_checkpointing", "balance_loss", "bias_rate", "indexer_loss")


class Difference(NamedTuple):
    key: str
    ours: Any
    is_harmless: bool  # we lack a bias or a gain, which is exactly a bias of zero or a gain of one


def options_of(net: Decoder) -> NetOptions:
    description = _tidy(description_of(net))
    if description["class_path"] != GPT.__name__ or not isinstance(net, GPT):
        raise ZooError(f"No Hugging Face family can express {description['class_path']}, only a plain GPT.")
    for module in net.modules():
        if isinstance(module, Part) and not is_built_in(type(module)):
            raise ZooError(f"No Hugging Face family can express {type(module).__name__}, which is a part of your own.")
    options = dict(description["init_args"])
    block, blocks = options.pop("block"), options.pop("blocks")
    blocks = blocks or [block]
    options["d_ff"] = options["d_ff"] or 4 * options["d_model"]

    flat = NetOptions(flatten(options))
    flat.layers = [_layer(blocks[i % len(blocks)], module, options) for i, module in enumerate(net.blocks)]
    for layer in reversed(flat.layers):
        flat.update({key: value for key, value in _as_block(layer).items() if value is not None})
    flat.embeds_positions = type(net.positions).embed is not Positions.embed
    return flat


def _tidy(value: Any, kind: Any = None) -> Any:
    """A description with floats where its options call for them, as transformers insists, and with bare class names."""
    if isinstance(value, list | tuple):
        return list(map(_tidy, value))
    if not (isinstance(value, dict) and "class_path" in value):
        return float(value) if isinstance(value, int) and kind in (float, float | None) else value
    known = registry.options(registry.find(value["class_path"]))
    options = {
        name: _tidy(item, known[name].annotation if name in known else None)
        for name, item in value["init_args"].items()
    }
    # A built-in part is called zoo.Name while a user's part holds its name.
    return {"class_path": value["class_path"].removeprefix("zoo."), "init_args": options}


def _layer(block: Description, module: nn.Module, net: dict[str, Any]) -> NetOptions:
    options = dict(block["init_args"])
    for slot in ("attn", "mlp", "experts"):
        if isinstance(options.get(slot), dict) and hasattr(module, slot):
            options[slot] = _plain(_filled(options[slot], getattr(module, slot)), net)
    return NetOptions({"class": block["class_path"]} | flatten(options))


def _filled(part: Description, module: nn.Module) -> Description:
    """An option that was left at None takes the value that the part worked out, and keeps under the same name."""
    options = dict(part["init_args"])
    for name, value in options.items():
        if value is None and isinstance(worked_out := getattr(module, name, None), int | float):
            options[name] = worked_out
    return part | {"init_args": options}


def _plain(part: Description, net: dict[str, Any]) -> Description:
    """The spelling that the families use for a part that has several."""
    name, options = part["class_path"], dict(part["init_args"])
    if name == MultiHeadAttention.__name__:
        name, head_dim = GroupedQueryAttention.__name__, net["d_model"] // net["n_heads"]
        sizes = {"n_kv_heads": net["n_heads"], "head_dim": head_dim, "scale": head_dim**-0.5}
        options = describe(GroupedQueryAttention)["init_args"] | options | sizes | {"out_bias": options["bias"]}
    if name == GatedMLP.__name__ and options["activation"] == "silu":
        name, options = SwiGLU.__name__, {"bias": options["bias"]}
    if "head_norm" in options and (options["qk_norm"] or options["head_norm"]):
        options |= {"qk_norm": True, "head_norm": options["head_norm"] or describe(partial(RMSNorm, gain=False))}
    if "positions" in options:
        options["positions"] = options["positions"] or net["positions"]
    return {"class_path": name, "init_args": options}


def differences(ours: NetOptions, theirs: NetOptions, irrelevant: tuple[str, ...]) -> list[Difference]:
    """Where two models differ in more than how they are trained. A part of another class counts once."""
    ignored = tuple(f".{end}" for end in _TRAINING_ONLY + irrelevant)
    in_layers = ("block",) if ours.embeds_positions or theirs.embeds_positions else ("block", "positions")
    outside = NetOptions({key: value for key, value in ours.items() if key.partition(".")[0] not in in_layers})
    found: list[Difference] = []
    for mine, other in [
        (outside, theirs),
        *zip(map(_as_block, ours.layers), map(_as_block, theirs.layers), strict=True),
    ]:
        for key, value in mine.items():
            part = key.rpartition(".")[0]
            if f".{key}".endswith(ignored) or mine[part] != other[part] or _same(value, other[key]):
                continue
            difference = Difference(key, value, is_harmless=key.endswith(("bias", "gain")) and value is False)
            if difference not in found:
                found.append(difference)
    return found


def _as_block(layer: NetOptions) -> NetOptions:
    return NetOptions({f"block.{key}".removesuffix(".class"): value for key, value in layer.items()})


def _same(one: Any, other: Any) -> bool:
    """Up to how many digits of a number such as sqrt(d_model) were typed."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)
