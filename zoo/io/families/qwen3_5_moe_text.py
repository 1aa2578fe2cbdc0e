"""The language model of Qwen3.5 with experts: in every layer, hundreds of narrow ones and a gated shared one."""

from zoo.errors import require_positive
from zoo.io.families import qwen3_5_text, qwen3_moe
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, given

DEFAULTS = qwen3_moe.DEFAULTS | qwen3_5_text.DEFAULTS
DEFAULTS |= {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
# Qwen3-Next has these options, but transformers does not read them here.
_FIXED = {"intermediate_size": None, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}


def model(config: Config) -> GPTFactory:
    d_shared = config["shared_expert_intermediate_size"]
    require_positive(shared_expert_intermediate_size=d_shared)
    return qwen3_5_text.model(config, qwen3_moe.mlps(config, d_shared=d_shared, shared_gate=True))


def model_config(net: NetOptions) -> Config:
    """The reverse of `model`."""
    shared = given(shared_expert_intermediate_size=net["block.mlp.d_shared"])
    return qwen3_5_text.to_config(net) | qwen3_moe.mlps_config(net) | shared


def to_model(config: Config) -> GPTFactory:
    return model(config | _FIXED)


def to_config(net: NetOptions) -> Config:
    return {key: value for key, value in model_config(net).items() if key not in _FIXED}


Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    to_model,
    to_config,
    qwen3_5_text.layer_table,
    DEFAULTS,
    skipped=qwen3_5_text.SKIPPED,
    multimodal="qwen3_5_moe",
    irrelevant=("d_ff",),
).register()
