"""Mixtral: Mistral with experts in place of the MLP. The other families with experts are made of its pieces."""

from collections.abc import Callable
from functools import partial
from typing import Any

from zoo.components.experts import MixtureOfExperts
from zoo.components.roles import FeedForwardSlot
from zoo.components.routers import SoftmaxRouter
from zoo.io.families import llama
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, require
from zoo.io.families.table import Either, Interleaved, Table

_DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}


def router(config: Config, **options: Any) -> partial[SoftmaxRouter]:
    return partial(SoftmaxRouter, balance_loss=config["router_aux_loss_coef"], **options)


def experts(config: Config, cls: type[MixtureOfExperts] = MixtureOfExperts, **options: Any) -> FeedForwardSlot:
    """Experts as wide as the MLP would be, unless `options` says otherwise."""
    require(config, "hidden_act", "silu", "swish")
    if "n_experts" not in options:
        options["n_experts"] = config.get("num_experts", config["num_local_experts"])
    return partial(cls, **{"top_k": config["num_experts_per_tok"], "d_expert": config["intermediate_size"]} | options)


def to_model(config: Config) -> GPTFactory:
    attn = llama.attention(config, bias=False, window=config["sliding_window"])
    return llama.model(config, [llama.block(config, attn, mlp=experts(config, router=router(config)))])


def experts_config(net: NetOptions) -> Config:
    return {
        "intermediate_size": net["block.mlp.d_expert"],
        "num_local_experts": net["block.mlp.n_experts"],
        "num_experts_per_tok": net["block.mlp.top_k"],
        "router_aux_loss_coef": net["block.mlp.router.balance_loss"],
    }


def to_config(net: NetOptions) -> Config:
    return llama.common_config(net) | experts_config(net) | {"sliding_window": net["block.attn.window"]}


def separate(mlp: Any, gate: str, up: str, down: str) -> Table:
    """Each expert under its number, as in published files."""
    stacks = {gate: mlp.gate_proj.weight, up: mlp.up_proj.weight, down: mlp.down_proj.weight}
    return [{f"{name}.weight": stack[expert] for name, stack in stacks.items()} for expert in range(mlp.n_experts)]


def stacked(mlp: Any) -> Table:
    """As transformers holds the experts in memory, and can also save them."""
    gate_up = Interleaved([mlp.gate_proj.weight, mlp.up_proj.weight], dim=1)
    return {"gate_up_proj": gate_up, "down_proj": mlp.down_proj.weight}


def layer_table(block: Any, router: Callable[[Any], dict[str, Table]] = lambda router: {"gate": router}) -> Table:
    """Published files have other names for the experts than transformers has in memory."""
    layer = llama.layer_table(block, mlp=lambda mlp: router(mlp.router) | {"experts": stacked(mlp)})
    published = router(block.mlp.router) | {"experts": separate(block.mlp, "w1", "w3", "w2")}
    return Either(layer | {"mlp": None, "block_sparse_moe": published}, layer)


Family("mixtral", "MixtralForCausalLM", to_model, to_config, layer_table, _DEFAULTS, irrelevant=("d_ff",)).register()
