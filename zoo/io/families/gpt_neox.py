"""GPT-NeoX and Pythia: attention and MLP side by side, and rotary positions on a quarter of each head."""

from functools import partial
from typing import Any

from zoo.components.attention import GroupedQueryAttention
from zoo.components.block import TransformerDecoderBlock
from zoo.components.block_variants import ParallelDecoderBlock
from zoo.components.feedforward import MLP
from zoo.components.norms import LayerNorm
from zoo.io.families import llama, rotary
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, activation, activation_name
from zoo.io.families.table import Table, interleave

_DEFAULTS = {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "attention_bias": True,
    "use_parallel_residual": True,
    "rotary_emb_base": 10_000.0,
    "rotary_pct": 0.25,
    "tie_word_embeddings": False,
}


def to_model(config: Config) -> GPTFactory:
    norm = partial(LayerNorm, eps=config["layer_norm_eps"])
    block = partial(
        ParallelDecoderBlock if config["use_parallel_residual"] else TransformerDecoderBlock,
        norm=norm,
        attn=partial(GroupedQueryAttention, bias=config["attention_bias"]),
        mlp=partial(MLP, activation=activation(config, "hidden_act", MLP)),
    )
    usual_names = {"rope_theta": config["rotary_emb_base"], "partial_rotary_factor": config["rotary_pct"]}
    return llama.model(config, [block], norm=norm, positions=rotary.read(config | usual_names, may_be_partial=True))


def to_config(net: NetOptions) -> Config:
    positions = rotary.write(net.layers)
    return llama.sizes_config(net) | {
        "hidden_act": activation_name(net["block.mlp.activation"] or "gelu"),
        "layer_norm_eps": net["norm.eps"],
        "use_parallel_residual": net["block"] == ParallelDecoderBlock.__name__,
        "rotary_emb_base": positions["rope_theta"],
        "rotary_pct": positions.get("partial_rotary_factor", 1.0),
        "rope_scaling": positions["rope_scaling"],
        **llama.attention_bias(net),
    }


def _layer(block: Any) -> Table:
    by_head = interleave(*llama.qkv(block.attn), groups=block.attn.heads[0])
    return {
        "input_layernorm": block.ln1,
        "attention": {"query_key_value": by_head, "dense": block.attn.out_proj},
        "post_attention_layernorm": block.ln2,
        "mlp": {"dense_h_to_4h": block.mlp[0], "dense_4h_to_h": block.mlp[2]},
    }


Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    to_model,
    to_config,
    _layer,
    _DEFAULTS,
    prefix="gpt_neox.",
    embedding="embed_in",
    norm="final_layer_norm",
    head="embed_out",
    skipped=r"\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)$",
).register()
