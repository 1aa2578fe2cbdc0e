"""GLM-4.7-Flash: DeepSeek-V3 in which any layer may be dense."""

from dataclasses import replace

from zoo.io.families import deepseek_v3
from zoo.io.families.family import Config, GPTFactory, NetOptions, per_layer

_DENSE, _SPARSE = "dense", "sparse"

_DEFAULTS = deepseek_v3.FAMILY.defaults | {
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def dense_layers(config: Config) -> list[bool]:
    """Whether each layer has a plain MLP in place of the experts."""
    n_dense = config["first_k_dense_replace"]
    kinds = per_layer(config, "mlp_layer_types", lambda n: _DENSE if n < n_dense else _SPARSE, (_DENSE, _SPARSE))
    return [kind == _DENSE for kind in kinds]


def dense_layers_config(net: NetOptions) -> Config:
    return {"mlp_layer_types": [_SPARSE if layer["mlp.n_experts"] else _DENSE for layer in net.layers]}


def to_model(config: Config) -> GPTFactory:
    attns = [deepseek_v3.attention(config)] * config["num_hidden_layers"]
    return deepseek_v3.model(config, attns, dense_layers(config))


def to_config(net: NetOptions) -> Config:
    return deepseek_v3.to_config(net) | dense_layers_config(net)


replace(
    deepseek_v3.FAMILY,
    name="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    to_model=to_model,
    to_config=to_config,
    defaults=_DEFAULTS,
).register()
