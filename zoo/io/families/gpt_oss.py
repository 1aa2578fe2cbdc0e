"""gpt-oss: attention with sinks, a window in every other layer, and experts with a bounded activation."""

from functools import partial
from typing import Any

from zoo.components.attention import SinkAttention
from zoo.components.experts import ClampedMixtureOfExperts
from zoo.io.families import llama, mixtral
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, windows, windows_config
from zoo.io.families.table import Interleaved, Table

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = llama.DEFAULTS | {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "router_aux_loss_coef": 0.001,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}


def to_model(config: Config) -> GPTFactory:
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _YARN}
    activation = {"limit": float(config["swiglu_limit"]), "sharpness": float(config["swiglu_alpha"])}
    router = mixtral.router(config, bias=True)
    mlp = mixtral.experts(config, ClampedMixtureOfExperts, router=router, bias=True, **activation)
    layer_windows = windows(config, lambda layer: layer % 2 == 0)
    attns = [llama.attention(config, SinkAttention, window=window) for window in layer_windows]
    return llama.model(config, [llama.block(config, attn, mlp=mlp) for attn in attns])


def to_config(net: NetOptions) -> Config:
    config = llama.common_config(net) | llama.attention_bias(net) | windows_config(net) | mixtral.experts_config(net)
    return config | {
        "rope_scaling": config["rope_scaling"] or {"rope_type": "default"},  # none would mean YaRN
        "sliding_window": config["sliding_window"] or _DEFAULTS["sliding_window"],  # they need one even if it is unused
        "swiglu_limit": float(net["block.mlp.limit"]),
        "swiglu_alpha": float(net["block.mlp.sharpness"]),
    }


def _attention_table(attn: Any) -> Table:
    return llama.attention_table(attn) | {"sinks": attn.sinks}


def _mlp_table(mlp: Any) -> Table:
    """Their experts' matrices are (in, out), and the gate's channels alternate with the others."""
    gate, up, down, width = mlp.gate_proj, mlp.up_proj, mlp.down_proj, mlp.d_expert
    experts: Table = {
        "gate_up_proj": Interleaved([gate.weight.mT, up.weight.mT], groups=width, dim=2),
        "gate_up_proj_bias": Interleaved([gate.bias, up.bias], groups=width, dim=1),
        "down_proj": down.weight.mT,
        "down_proj_bias": down.bias,
    }
    return {"router": mlp.router, "experts": experts}


_layer = partial(llama.layer_table, attn=_attention_table, mlp=_mlp_table)

Family("gpt_oss", "GptOssForCausalLM", to_model, to_config, _layer, _DEFAULTS, irrelevant=("d_ff",)).register()
