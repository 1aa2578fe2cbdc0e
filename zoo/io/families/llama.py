"""Llama: RMSNorm, rotary positions, grouped queries and SwiGLU. Most other families are made of its pieces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from zoo.components.attention import GroupedQueryAttention
from zoo.components.block import TransformerDecoderBlock
from zoo.components.feedforward import GatedMLP, SwiGLU
from zoo.components.norms import RMSNorm
from zoo.components.roles import AttentionSlot, BlockSlot, FeedForwardSlot, NormSlot
from zoo.errors import ZooError
from zoo.io.families import rotary
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, activation, activation_name, pattern, require
from zoo.io.families.table import Projection, Table, split
from zoo.models.gpt import GPT

SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "d_ff": "intermediate_size",
    "tie_head": "tie_word_embeddings",
}
DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}


def norm(config: Config) -> NormSlot:
    return partial(RMSNorm, eps=config["rms_norm_eps"])


def attention(
    config: Config, cls: type[GroupedQueryAttention] = GroupedQueryAttention, **options: Any
) -> AttentionSlot:
    sizes = {"n_kv_heads": config["num_key_value_heads"], "head_dim": config["head_dim"]}
    return partial(cls, **sizes | {"bias": config["attention_bias"]} | options)


def mlp(config: Config, *, bias: bool = False, key: str = "hidden_act") -> FeedForwardSlot:
    name = activation(config, key, GatedMLP)
    return partial(SwiGLU, bias=bias) if name == "silu" else partial(GatedMLP, activation=name, bias=bias)


def block(config: Config, attn: AttentionSlot, cls: Any = TransformerDecoderBlock, **options: Any) -> BlockSlot:
    """A block with this attention, and with Llama's norm and MLP unless `options` has others."""
    return partial(cls, attn=attn, **{"norm": norm(config), "mlp": mlp(config)} | options)


def model(config: Config, blocks: Sequence[BlockSlot], **options: Any) -> GPTFactory:
    """A GPT with a block for each layer or one for all. Its norm and positions are Llama's unless given."""
    if "norm" not in options:
        options["norm"] = norm(config)
    if "positions" not in options:
        options["positions"] = rotary.read(config)
    sizes = {ours: config[theirs] for ours, theirs in SIZES.items()}
    return partial(GPT, **sizes | pattern(blocks) | options)


def to_model(config: Config) -> GPTFactory:
    require(config, "rope_interleaved", False)
    return model(config, [block(config, attention(config), mlp=mlp(config, bias=config["mlp_bias"]))])


def sizes_config(net: NetOptions) -> Config:
    return {theirs: net[ours] for ours, theirs in SIZES.items()}


def common_config(net: NetOptions) -> Config:
    """What every family that builds on this one writes."""
    return sizes_config(net) | {
        "num_key_value_heads": net["block.attn.n_kv_heads"],
        "head_dim": net["block.attn.head_dim"],
        "hidden_act": activation_name(net["block.mlp.activation"] or "silu"),
        "rms_norm_eps": net["norm.eps"],
        **rotary.write(net.layers),
    }


def attention_bias(net: NetOptions) -> Config:
    return {"attention_bias": bool(net["block.attn.bias"] or net["block.attn.out_bias"])}


def to_config(net: NetOptions) -> Config:
    return common_config(net) | attention_bias(net) | {"mlp_bias": bool(net["block.mlp.bias"])}


def require_whole_heads(net: NetOptions) -> None:
    """In some families, transformers insists on this even where head_dim is given."""
    if net["d_model"] % net["n_heads"]:
        raise ZooError("d_model must be divisible by n_heads.")


def _own_config(net: NetOptions) -> Config:
    require_whole_heads(net)
    return to_config(net)


def qkv(attn: Any) -> list[Projection]:
    return split(attn.qkv_proj, [heads * attn.head_dim for heads in attn.heads])


def attention_table(attn: Any) -> dict[str, Table]:
    return {
        **dict(zip(("q_proj", "k_proj", "v_proj"), qkv(attn), strict=False)),  # an attention may lack the last ones
        "o_proj": attn.out_proj,
        "q_norm": attn.q_norm,
        "k_norm": attn.k_norm,
    }


def mlp_table(mlp: Any) -> dict[str, Table]:
    gate, up = split(mlp.gate_up_proj, [mlp.down_proj.in_features] * 2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": mlp.down_proj}


def layer_table(
    block: Any, attn: Callable[[Any], Table] = attention_table, mlp: Callable[[Any], Table] = mlp_table
) -> dict[str, Table]:
    return {
        "input_layernorm": block.ln1,
        "self_attn": attn(block.attn),
        "post_attention_layernorm": block.ln2,
        "mlp": mlp(block.mlp),
    }


Family("llama", "LlamaForCausalLM", to_model, _own_config, layer_table, DEFAULTS).register()
