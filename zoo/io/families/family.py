"""What a family consists of, and helpers for reading its config.json."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from zoo.components.roles import BlockSlot
from zoo.errors import ZooError
from zoo.io.families.table import Table
from zoo.models.gpt import GPT
from zoo.registry import Description, Part, describe, options

Config = dict[str, Any]  # a config.json
GPTFactory = partial[GPT]

SLIDING, FULL = "sliding_attention", "full_attention"

# Theirs and ours. An export writes the first of their names that fits.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}

_NOT_TEXT = r"^(model\.)?(vision_tower|visual|multi_modal_projector)\."  # in a multimodal model
_MAX_LAYERS = 10_000  # a family lists its layers one by one, before the model's size is known


class NetOptions(dict[str, Any]):
    """Options under their dotted names, as on the command line. One that the model lacks reads as None.

    A model's options have each layer's in `layers`, with keys such as "attn.window". Its own "block.attn.window" is
    the value in the first layer that has one. "attn.positions" always holds the positions in effect in that layer.
    """

    layers: list["NetOptions"]
    embeds_positions: bool  # if not, the model's positions matter only through those in effect in each layer

    def __missing__(self, key: str) -> Any:
        return None


class OptionTable:
    """A part's options, each as `ours=(their name in config.json, their default)`."""

    def __init__(self, **options: tuple[str, Any]) -> None:
        self.names = {ours: theirs for ours, (theirs, _) in options.items()}
        self.defaults: Config = dict(options.values())

    def read(self, config: Config) -> dict[str, Any]:
        return {ours: config[theirs] for ours, theirs in self.names.items()}

    def write(self, options: NetOptions, part: str) -> Config:
        return {theirs: options[f"{part}.{ours}"] for ours, theirs in self.names.items()}


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers, as a GPT of our parts.

    Args:
        name: The `model_type`.
        architecture: The class that transformers opens it with.
        to_model: The GPT that a config.json describes. It refuses an option that our parts cannot express.
        to_config: The config.json nearest to a GPT's options. It checks nothing: an export reads the result back and
            compares, and takes an error to mean that the model is of another family.
        layer_table: Their names for the weights of a block from `to_model`. See `table.py`.
        defaults: What transformers assumes where config.json is silent.
        model_table: Their names for any weights outside the blocks that the fields below do not name.
        unused: Their names for tensors that a file may hold, though this model has no use for them.
        prefix: What comes before each name. Some files leave it out.
        embedding: Their name for the embedding.
        positions: Their name for the table of learned positions, if there is one.
        layers: Their name for the list of blocks.
        norm: Their name for the final norm.
        head: Their name for the head, which has no prefix.
        skipped: A regular expression for tensors in their files that are no part of the language model. In it,
            `{n_layers}` stands for the depth.
        multimodal: The `model_type` of a model that holds this one under `text_config`.
        layer_options: The keys of `per_layer_config` that `to_model` obeys.
        irrelevant: Ends of our dotted options that do not change this family's logits, such as "d_ff".
        in_fp32: Ends of their names for the tensors that an export keeps in fp32, whatever its dtype.
        loaded_prefix: The prefix in a model that transformers has loaded, if it differs from that in the files.
        not_in_peft: Ends of their names for the weights that peft cannot adapt, so that an adapter holds them whole.
    """

    name: str
    architecture: str
    to_model: Callable[[Config], GPTFactory]
    to_config: Callable[[NetOptions], Config]
    layer_table: Callable[[Any], Table]
    defaults: Config = field(default_factory=dict)
    model_table: Callable[[Any], dict[str, Table]] = lambda net: {}
    unused: Callable[[Any], Sequence[str]] = lambda net: ()
    prefix: str = "model."
    embedding: str = "embed_tokens"
    positions: str | None = None
    layers: str = "layers"
    norm: str = "norm"
    head: str = "lm_head"
    skipped: str = r"\.rotary_emb\.inv_freq$"
    multimodal: str | None = None
    layer_options: tuple[str, ...] = ()
    irrelevant: tuple[str, ...] = ()
    in_fp32: tuple[str, ...] = ()
    loaded_prefix: str | None = None
    not_in_peft: tuple[str, ...] = ()

    def register(self) -> None:
        FAMILIES[self.name] = self
        if self.multimodal:
            TEXT_MODELS[self.multimodal] = self

    def table(self, net: Any) -> Table:
        """Their names for every weight but the head."""
        layers = list(map(self.layer_table, net.blocks))
        table = {self.embedding: net.embedding, self.layers: layers, self.norm: net.norm}
        return table | self.model_table(net) | ({self.positions: net.positions.table} if self.positions else {})

    def table_name(self, stored: str) -> str:
        """The table's name for a tensor in one of their files."""
        name = re.sub(rf"^({re.escape(self.prefix)}|model\.|language_model\.)+", "", stored)
        name = re.sub(r"^blocks\.", f"{self.layers}.", name)  # as transformers saves Kimi K2.5's layers
        return name.replace("lm_head.", f"{self.head}.")  # newer files call every head so

    def skips(self, stored: str, n_layers: int) -> bool:
        """Whether a tensor in one of their files is no part of the language model."""
        return bool(re.search(f"{_NOT_TEXT}|{self.skipped}".replace("{n_layers}", str(n_layers)), stored))

    def describe(self, config: Config) -> Description:
        """The description of the model in a config.json."""
        config = self.defaults | config
        if (depth := config.get("num_hidden_layers", 0)) > _MAX_LAYERS:
            raise ZooError(f"num_hidden_layers is {depth:,}, and the limit is {_MAX_LAYERS:,}.")
        require(config, "is_causal", True, None)
        overridden = {key for changes in (config.get("per_layer_config") or {}).values() for key in changes}
        if unsupported := overridden.difference(self.layer_options):
            raise ZooError(f"{min(unsupported)} in per_layer_config is not supported.")
        return describe(self.to_model(config))


FAMILIES: dict[str, Family] = {}
TEXT_MODELS: dict[str, Family] = {}  # for the `model_type` of a multimodal model, the family of its `text_config`


def require(config: Config, key: str, *supported: Any) -> Any:
    """The value of an option, of which we support only some. The first of those is the default."""
    value = config.get(key, supported[0])
    if value not in supported:
        raise ZooError(f"{key} = {value!r} is not supported, only {' or '.join(map(repr, supported))}.")
    return value


def given(**values: Any) -> Config:
    """The values that are not None. One for a part that the model lacks is left to transformers' default."""
    return {key: value for key, value in values.items() if value is not None}


def activation(config: Config, key: str, part: type[Part]) -> Any:
    """Our name for their activation, if the part offers it."""
    offered = get_args(options(part)["activation"].annotation)
    return _ACTIVATIONS[require(config, key, *(theirs for theirs, ours in _ACTIVATIONS.items() if ours in offered))]


def activation_name(ours: str) -> str:
    return {name: theirs for theirs, name in reversed(_ACTIVATIONS.items())}[ours]


def per_layer(config: Config, key: str, default: Callable[[int], Any], supported: Sequence[Any]) -> list[Any]:
    """A list with an entry for each layer, such as `layer_types`. Older files leave it to a rule, `default(layer)`."""
    depth = config["num_hidden_layers"]
    values = config.get(key) or [default(layer) for layer in range(depth)]
    if len(values) < depth:
        raise ZooError(f"{key} has {len(values)} entries, but num_hidden_layers is {depth}.")
    return [require({key: value}, key, *supported) for value in values[:depth]]


def windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window, by `layer_types` or else by the family's rule for which layers have one."""
    kinds = per_layer(config, "layer_types", lambda layer: SLIDING if slides(layer) else FULL, (FULL, SLIDING))
    if SLIDING in kinds and not config.get("sliding_window"):
        raise ZooError(f"layer_types has {SLIDING!r}, but no sliding_window is in use.")
    return [config["sliding_window"] if kind == SLIDING else None for kind in kinds]


def windows_config(net: NetOptions) -> Config:
    """The reverse of `windows`."""
    kinds = [SLIDING if layer["attn.window"] else FULL for layer in net.layers]
    return {"sliding_window": net["block.attn.window"], "layer_types": kinds}


def pattern(blocks: Sequence[BlockSlot]) -> dict[str, Any]:
    """A GPT's `block`, if the layers are alike, or else its `blocks`: the shortest pattern that repeats to these."""
    described = [describe(block) for block in blocks]
    period = next((n for n in range(1, len(blocks)) if described[n:] == described[:-n]), len(blocks))
    return {"block": blocks[0]} if period == 1 else {"blocks": list(blocks[:period])}
