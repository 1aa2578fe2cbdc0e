"""DeepSeek-V3, R1 and Kimi K2.5: latent attention, and after a few dense layers, shared and routed experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from zoo.components.experts import MixtureOfExperts
from zoo.components.latent_attention import LatentAttention
from zoo.components.norms import RMSNorm
from zoo.components.positions import YaRNRotaryPositions, yarn_gain
from zoo.components.roles import AttentionSlot, FeedForwardSlot
from zoo.components.routers import SigmoidRouter
from zoo.errors import ZooError, require_positive
from zoo.io.families import llama, mixtral, qwen3_moe, rotary
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, OptionTable, given, require
from zoo.io.families.table import Table

ATTENTION = OptionTable(
    kv_rank=("kv_lora_rank", 512),
    q_rank=("q_lora_rank", 1536),
    head_dim=("qk_nope_head_dim", 128),
    rotary_dim=("qk_rope_head_dim", 64),
    v_dim=("v_head_dim", 128),
    interleaved=("rope_interleave", True),
    bias=("attention_bias", False),
)
ROUTER = OptionTable(
    n_groups=("n_group", 8),
    top_groups=("topk_group", 4),
    normalize=("norm_topk_prob", True),
    scale=("routed_scaling_factor", 2.5),
)
_DEFAULTS = llama.DEFAULTS | ATTENTION.defaults | ROUTER.defaults
_DEFAULTS |= {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
}


def attention(config: Config, cls: type[LatentAttention] = LatentAttention, **others: Any) -> AttentionSlot:
    require(config, "num_key_value_heads", None, config["num_attention_heads"])
    options = ATTENTION.read(config)
    scale = (options["head_dim"] + options["rotary_dim"]) ** -0.5
    if (rope := rotary.parameters(config))["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_gain(rope["factor"], rope["mscale_all_dim"]) ** 2
    return partial(cls, norm=partial(RMSNorm, eps=1e-6), scale=scale, **options, **others)


def model(config: Config, attns: Sequence[AttentionSlot], is_dense: Sequence[bool], **options: Any) -> GPTFactory:
    """From each layer's attention, and whether it has a plain MLP in place of the experts."""
    dense, sparse = llama.mlp(config), experts(config)
    mlps = [dense if is_plain else sparse for is_plain in is_dense]
    blocks = [llama.block(config, attn, mlp=mlp) for attn, mlp in zip(attns, mlps, strict=True)]
    return llama.model(config, blocks, **options)


def to_model(config: Config) -> GPTFactory:
    is_dense = [layer < config["first_k_dense_replace"] for layer in range(config["num_hidden_layers"])]
    return model(config, [attention(config)] * len(is_dense), is_dense)


def experts(config: Config) -> FeedForwardSlot:
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    require(config, "moe_layer_freq", 1)
    require_positive(n_shared_experts=config["n_shared_experts"])
    n_experts, width = config.get("num_local_experts", config["n_routed_experts"]), config["moe_intermediate_size"]
    if n_experts < 2 * config["n_group"]:
        raise ZooError(f"n_group = {config['n_group']} leaves fewer than two of the {n_experts} experts in a group.")
    router = partial(SigmoidRouter, **ROUTER.read(config))
    d_shared = config["n_shared_experts"] * width
    return mixtral.experts(config, n_experts=n_experts, d_expert=width, router=router, d_shared=d_shared)


def to_config(net: NetOptions) -> Config:
    config = llama.common_config(net) | ATTENTION.write(net, "block.attn")
    del config["head_dim"]
    if net["block.attn.positions"] == YaRNRotaryPositions.__name__:
        config["rope_scaling"] |= _mscales(net)
    return config | {"num_key_value_heads": net["n_heads"]} | experts_config(net)


def experts_config(net: NetOptions) -> Config:
    width = net["block.mlp.d_expert"]
    return given(
        n_routed_experts=net["block.mlp.n_experts"],
        num_experts_per_tok=net["block.mlp.top_k"],
        moe_intermediate_size=width,
        n_shared_experts=width and max(1, (net["block.mlp.d_shared"] or 0) // width),
        first_k_dense_replace=sum(not layer["mlp.n_experts"] for layer in net.layers),
        num_nextn_predict_layers=0,
        **ROUTER.write(net, "block.mlp.router"),
    )


def _mscales(net: NetOptions) -> Config:
    """Their config gives the scale of the scores through two weights in YaRN's gain, `mscale` and `mscale_all_dim`."""
    factor, width = net["block.attn.positions.factor"], net["block.attn.head_dim"] + net["block.attn.rotary_dim"]
    on_all = math.sqrt(net["block.attn.scale"] * math.sqrt(width))
    if factor <= 1 or math.isclose(on_all, 1):
        return {}
    on_rotated = on_all * (net["block.attn.positions.attention_factor"] or yarn_gain(factor))
    weights = (round((gain - 1) / (yarn_gain(factor) - 1), 12) for gain in (on_rotated, on_all))
    return dict(zip(("mscale", "mscale_all_dim"), weights, strict=True))


def attention_table(attn: Any) -> Table:
    return {
        "q_a_proj": attn.q_down_proj,
        "q_a_layernorm": attn.q_norm,
        "q_b_proj" if attn.q_down_proj else "q_proj": attn.q_proj,
        "kv_a_proj_with_mqa": attn.kv_down_proj,
        "kv_a_layernorm": attn.kv_norm,
        "kv_b_proj": attn.kv_up_proj,
        "o_proj": attn.out_proj,
    }


def mlp_table(mlp: Any) -> Table:
    if not isinstance(mlp, MixtureOfExperts):
        return llama.mlp_table(mlp)
    return {
        "gate": {"weight": mlp.router.weight, "e_score_correction_bias": mlp.router.balancing_bias},
        "experts": qwen3_moe.experts_table(mlp),
        "shared_experts": llama.mlp_table(mlp.shared),
    }


layer_table = partial(llama.layer_table, attn=attention_table, mlp=mlp_table)

FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    to_model,
    to_config,
    layer_table,
    _DEFAULTS,
    # A layer past the last predicts a further token, and mm_projector belongs to Kimi's images.
    skipped=r"\.rotary_emb\.inv_freq$|^model\.layers\.{n_layers}\.|^(model\.)?mm_projector\.",
    in_fp32=("e_score_correction_bias",),
)
replace(FAMILY, multimodal="kimi_k25").register()  # set here, since other families are copies of FAMILY
