"""GLM-4.5 and its successors: DeepSeek-V3's experts, with grouped queries that rotate half of each head."""

from functools import partial

from zoo.errors import ZooError
from zoo.io.families import deepseek_v3, llama, rotary
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions

_DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def to_model(config: Config) -> GPTFactory:
    head_dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]  # it may round down
    head_norm = llama.norm(config) if config["use_qk_norm"] else None
    attn = llama.attention(config, head_dim=head_dim, head_norm=head_norm, out_bias=False)
    is_dense = [layer < config["first_k_dense_replace"] for layer in range(config["num_hidden_layers"])]
    return deepseek_v3.model(
        config, [attn] * len(is_dense), is_dense, positions=rotary.read(config, may_be_partial=True)
    )


def to_config(net: NetOptions) -> Config:
    if not net["block.mlp.n_experts"]:  # with dense layers alone, it would take the place of a plainer family
        raise ZooError("The model has no experts.")
    attention = {"attention_bias": net["block.attn.bias"], "use_qk_norm": net["block.attn.qk_norm"]}
    return {"partial_rotary_factor": 1.0} | llama.common_config(net) | attention | deepseek_v3.experts_config(net)


Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    to_model,
    to_config,
    partial(llama.layer_table, mlp=deepseek_v3.mlp_table),
    _DEFAULTS,
    skipped=r"^model\.layers\.{n_layers}\.",  # a layer past the last predicts a further token
    in_fp32=("e_score_correction_bias",),
).register()
