"""Kimi Linear: DeepSeek-V3 with Kimi Delta Attention in three layers of four, and no positions in the fourth."""

from functools import partial
from typing import Any

from zoo.components.experts import MixtureOfExperts
from zoo.components.latent_attention import LatentAttention
from zoo.components.norms import RMSNorm
from zoo.components.positions import NoPositions
from zoo.components.recurrent import KimiDeltaAttention
from zoo.components.roles import AttentionSlot
from zoo.io.families import deepseek_v3, glm4_moe_lite, llama, mixtral
from zoo.io.families.family import FULL, Config, Family, GPTFactory, NetOptions, given, per_layer, require
from zoo.io.families.table import Either, Table, split

_LINEAR = "linear_attention"

# Our options, with their names in `linear_attn_config` and outside it.
_DELTA = {
    "n_key_heads": ("num_heads", "linear_num_heads"),
    "key_dim": ("head_dim", "linear_head_dim"),
    "kernel_size": ("short_conv_kernel_size", "linear_conv_kernel_dim"),
}
# DeepSeek's names, which transformers reads too, and those that Kimi's files have instead.
_ALIASES = {
    "max_position_embeddings": "model_max_length",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
}
_DEFAULTS: Config = deepseek_v3.FAMILY.defaults | {
    "max_position_embeddings": 1_048_576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": None,
    "moe_intermediate_size": 1024,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "first_k_dense_replace": 1,
    "linear_attn_config": {},
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def to_model(config: Config) -> GPTFactory:
    config = config | {name: config[alias] for name, alias in _ALIASES.items() if alias in config}
    require(config, "moe_router_activation_func", "sigmoid")
    require(config, "use_grouped_topk", True)
    return deepseek_v3.model(config, _mixers(config), glm4_moe_lite.dense_layers(config), positions=NoPositions)


def _mixers(config: Config) -> list[AttentionSlot]:
    linear = config["linear_attn_config"]
    require(config, "num_key_value_heads", None, config["num_attention_heads"])
    require(config, "mla_use_nope", True)
    require(linear, "gate_lower_bound", None)
    delta = {ours: linear.get(inside, config[outside]) for ours, (inside, outside) in _DELTA.items()}
    latent = deepseek_v3.ATTENTION.read(config | {"rope_interleave": False})
    mixers: dict[str, AttentionSlot] = {
        _LINEAR: partial(KimiDeltaAttention, eps=config["rms_norm_eps"], **delta),
        FULL: partial(LatentAttention, norm=partial(RMSNorm, eps=1e-6), **latent),
    }

    def kind_of(layer: int) -> str:
        if {"kda_layers", "full_attn_layers"} <= linear.keys():
            return _LINEAR if layer + 1 in linear["kda_layers"] else FULL  # they count from 1
        return FULL if layer and layer % 4 == 0 else _LINEAR

    return [mixers[kind] for kind in per_layer(config, "layer_types", kind_of, list(mixers))]


def to_config(net: NetOptions) -> Config:
    layers = list(enumerate(net.layers, start=1))
    config = llama.sizes_config(net) | deepseek_v3.experts_config(net) | glm4_moe_lite.dense_layers_config(net)
    config |= given(
        **deepseek_v3.ATTENTION.write(net, "block.attn") | {"rope_interleave": None},
        num_key_value_heads=net["n_heads"],
        rms_norm_eps=net["norm.eps"],
        mla_use_nope=True,
        tie_word_embeddings=False,  # transformers never ties this head, so a tied one is written as a copy
    )
    config["linear_attn_config"] = given(
        **{inside: net[f"block.attn.{ours}"] for ours, (inside, _) in _DELTA.items()},
        kda_layers=[number for number, layer in layers if layer["attn"] == KimiDeltaAttention.__name__],
        full_attn_layers=[number for number, layer in layers if layer["attn"] != KimiDeltaAttention.__name__],
    )
    return {_ALIASES.get(name, name): value for name, value in config.items()}


def _mixer_table(mixer: Any) -> Table:
    if not isinstance(mixer, KimiDeltaAttention):
        return deepseek_v3.attention_table(mixer)
    rows = [mixer.n_key_heads * mixer.key_dim] * 3
    common: dict[str, Table] = {
        **dict(zip(("q_proj", "k_proj", "v_proj"), split(mixer.in_proj, rows), strict=True)),
        "b_proj": mixer.beta_proj,
        "g_a_proj": mixer.gate_proj[0],
        "g_b_proj": mixer.gate_proj[1],
        "o_norm": mixer.norm,
        "o_proj": mixer.out_proj,
    }
    decay: dict[str, Table] = {
        "f_a_proj": mixer.decay_proj[0],
        "f_b_proj": mixer.decay_proj[1],
        "dt_bias": mixer.decay.step_bias,
        "A_log": mixer.decay.log_rate.view(1, 1, -1, 1),
    }
    convolutions = dict(zip(("q_conv1d", "k_conv1d", "v_conv1d"), split(mixer.conv, rows), strict=True))
    return Either(common | decay | convolutions, common | {"forget_gate": decay, "conv1d": mixer.conv})


def _layer(block: Any) -> Table:
    """Published files call the experts `block_sparse_moe`. transformers gives every MLP that name, or none."""
    layer = llama.layer_table(block, attn=_mixer_table, mlp=deepseek_v3.mlp_table)
    renamed: dict[str, Any] = layer | {"mlp": None, "block_sparse_moe": layer["mlp"]}
    if not isinstance(block.mlp, MixtureOfExperts):
        return Either(layer, renamed, layer)  # exports take the first, and adapters the last
    experts = {"experts": mixtral.separate(block.mlp, "w1", "w3", "w2")}
    return Either(renamed | {"block_sparse_moe": renamed["block_sparse_moe"] | experts}, layer)


Family(
    "kimi_linear",
    "KimiLinearForCausalLM",
    to_model,
    to_config,
    _layer,
    _DEFAULTS,
    irrelevant=("tie_head", "attn.interleaved"),
    in_fp32=("e_score_correction_bias", "dt_bias", "A_log"),
).register()
