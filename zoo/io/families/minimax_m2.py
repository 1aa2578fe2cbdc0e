"""MiniMax-M2: Mixtral with OLMo 2's norms on queries and keys, and with sigmoid routing that a bias balances."""

from functools import partial
from typing import Any

from zoo.components.attention import FullNormAttention
from zoo.components.routers import SigmoidRouter
from zoo.io.families import llama, mixtral, rotary
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, require
from zoo.io.families.table import Table

_DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5_000_000.0,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}
# Published files state these, and transformers assumes them.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def to_model(config: Config) -> GPTFactory:
    for key, value in _FIXED.items():
        require(config, key, value)
    if config.get("rotary_dim"):
        config = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} | config
    attn = llama.attention(config, FullNormAttention, norm=llama.norm(config), bias=False)
    router = partial(SigmoidRouter, balance_loss=config["router_aux_loss_coef"])
    block = llama.block(config, attn, mlp=mixtral.experts(config, router=router))
    return llama.model(config, [block], positions=rotary.read(config, may_be_partial=True))


def to_config(net: NetOptions) -> Config:
    rotary_dim = int(net["block.attn.head_dim"] * net["block.attn.positions.share"])
    return llama.common_config(net) | mixtral.experts_config(net) | _FIXED | {"rotary_dim": rotary_dim}


def _router_table(router: Any) -> dict[str, Table]:
    return {"gate.weight": router.weight, "e_score_correction_bias": router.balancing_bias}


Family(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    to_model,
    to_config,
    partial(mixtral.layer_table, router=_router_table),
    _DEFAULTS,
    irrelevant=("d_ff",),
    in_fp32=("e_score_correction_bias",),
).register()
