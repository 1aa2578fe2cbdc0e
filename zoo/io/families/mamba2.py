"""Mamba-2: a stack of state space mixers, with neither attention, MLPs nor positions."""

import math
from functools import partial
from typing import Any

from zoo.components.block_variants import MixerBlock
from zoo.components.norms import RMSNorm
from zoo.components.positions import NoPositions
from zoo.components.recurrent import Mamba2
from zoo.errors import ZooError
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, OptionTable, require
from zoo.io.families.table import Table
from zoo.models.gpt import GPT

UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])  # how a `time_step_limit` that limits nothing is written

_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_heads": "num_heads",
    "n_layers": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "tie_head": "tie_word_embeddings",
}
_MIXER = OptionTable(
    head_dim=("head_dim", 64),
    state_size=("state_size", 128),
    n_groups=("n_groups", 8),
    kernel_size=("conv_kernel", 4),
    bias=("use_bias", False),
    conv_bias=("use_conv_bias", True),
    eps=("layer_norm_epsilon", 1e-5),
)
_DEFAULTS = _MIXER.defaults | {
    "max_position_embeddings": 131_072,  # they have no such limit, and keep ours as an unknown key
    "tie_word_embeddings": False,
    "expand": 2,
}


def to_model(config: Config) -> GPTFactory:
    require(config, "hidden_act", "silu", "swish")
    require(config, "rms_norm", True)
    require(config, "time_step_limit", *UNLIMITED)
    if config["num_heads"] * config["head_dim"] != config["expand"] * config["hidden_size"]:
        raise ZooError("num_heads x head_dim must equal expand x hidden_size.")
    norm = partial(RMSNorm, eps=config["layer_norm_epsilon"])
    mixer = partial(Mamba2, **_MIXER.read(config))
    sizes = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    return partial(GPT, **sizes, block=partial(MixerBlock, norm=norm, attn=mixer), norm=norm, positions=NoPositions)


def to_config(net: NetOptions) -> Config:
    return {
        **{theirs: net[ours] for ours, theirs in _SIZES.items()},
        **_MIXER.write(net, "block.attn"),
        "num_heads": net["block.attn.n_value_heads"],
        "expand": net["block.attn.n_value_heads"] * net["block.attn.head_dim"] // net["d_model"],
    }


def _layer(block: Any) -> Table:
    return {"norm": block.ln1, "mixer": mixer_table(block.attn)}


def mixer_table(mixer: Any) -> Table:
    return {
        "in_proj": mixer.in_proj,
        "conv1d": mixer.conv,
        "dt_bias": mixer.decay.step_bias,
        "A_log": mixer.decay.log_rate,
        "D": mixer.skip,
        "norm.weight": mixer.gain,
        "out_proj": mixer.out_proj,
    }


Family(
    "mamba2",
    "Mamba2ForCausalLM",
    to_model,
    to_config,
    _layer,
    _DEFAULTS,
    prefix="backbone.",
    embedding="embeddings",
    norm="norm_f",
    irrelevant=("d_ff", "n_heads"),
    not_in_peft=(".out_proj.weight",),
).register()
