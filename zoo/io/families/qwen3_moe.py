"""Qwen3-MoE: Qwen3 with many narrow experts, in every layer or in some."""

from collections.abc import Callable
from functools import partial
from typing import Any

from zoo.components.experts import MixtureOfExperts
from zoo.components.roles import FeedForwardSlot
from zoo.io.families import llama, mixtral
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, given
from zoo.io.families.table import Either, Table

DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 4,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def mlps(config: Config, **options: Any) -> list[FeedForwardSlot]:
    """Each layer's experts or plain MLP."""
    n_experts = config.get("num_local_experts", config["num_experts"])
    router = mixtral.router(config, normalize=config["norm_topk_prob"])
    sparse = mixtral.experts(
        config, n_experts=n_experts, d_expert=config["moe_intermediate_size"], router=router, **options
    )
    dense_layers, step = config["mlp_only_layers"] or [], config["decoder_sparse_step"]
    return [
        llama.mlp(config) if not n_experts or layer in dense_layers or (layer + 1) % step else sparse
        for layer in range(config["num_hidden_layers"])
    ]


def to_model(config: Config) -> GPTFactory:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    attn = llama.attention(config, head_norm=llama.norm(config), window=window)
    return llama.model(config, [llama.block(config, attn, mlp=mlp) for mlp in mlps(config)])


def mlps_config(net: NetOptions) -> Config:
    """The reverse of `mlps`."""
    return given(
        num_experts=net["block.mlp.n_experts"],
        num_experts_per_tok=net["block.mlp.top_k"],
        moe_intermediate_size=net["block.mlp.d_expert"],
        norm_topk_prob=net["block.mlp.router.normalize"],
        router_aux_loss_coef=net["block.mlp.router.balance_loss"],
        mlp_only_layers=[number for number, layer in enumerate(net.layers) if not layer["mlp.n_experts"]],
    )


def to_config(net: NetOptions) -> Config:
    window = {"sliding_window": net["block.attn.window"], "use_sliding_window": bool(net["block.attn.window"])}
    return llama.common_config(net) | llama.attention_bias(net) | mlps_config(net) | window


def experts_table(mlp: Any) -> Table:
    return Either(mixtral.separate(mlp, "gate_proj", "up_proj", "down_proj"), mixtral.stacked(mlp))


def mlp_table(mlp: Any, experts: Callable[[Any], Table] = experts_table) -> dict[str, Table]:
    if not isinstance(mlp, MixtureOfExperts):
        return llama.mlp_table(mlp)
    return {
        "gate": mlp.router,
        "experts": experts(mlp),
        "shared_expert": mlp.shared and llama.mlp_table(mlp.shared),
        "shared_expert_gate": mlp.shared_gate,
    }


_layer = partial(llama.layer_table, mlp=mlp_table)

Family("qwen3_moe", "Qwen3MoeForCausalLM", to_model, to_config, _layer, DEFAULTS).register()
