"""Qwen3.5's language model: three layers of Gated DeltaNet to each one of gated attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from zoo.components.attention import OutputGateAttention
from zoo.components.norms import ZeroCenteredRMSNorm
from zoo.components.recurrent import GatedDeltaNet
from zoo.components.roles import AttentionSlot, FeedForwardSlot
from zoo.io.families import llama, qwen3_moe, rotary
from zoo.io.families.family import FULL, Config, Family, GPTFactory, NetOptions, OptionTable, given, per_layer, require
from zoo.io.families.table import Projection, Table, interleave, split

SKIPPED = r"^(model\.)?mtp\."  # the layers that predict further tokens
_LINEAR = "linear_attention"
_DELTA_NET = OptionTable(
    n_key_heads=("linear_num_key_heads", 16),
    n_value_heads=("linear_num_value_heads", 32),
    key_dim=("linear_key_head_dim", 128),
    value_dim=("linear_value_head_dim", 128),
    kernel_size=("linear_conv_kernel_dim", 4),
)
DEFAULTS = llama.DEFAULTS | _DELTA_NET.defaults
DEFAULTS |= {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}


def model(config: Config, mlps: Sequence[FeedForwardSlot]) -> GPTFactory:
    require(config, "hidden_act", "silu", "swish")  # it follows the convolution too
    require(config, "attn_output_gate", True)
    eps, interval = config["rms_norm_eps"], config["full_attention_interval"]
    norm = partial(ZeroCenteredRMSNorm, eps=eps)
    mixers: dict[str, AttentionSlot] = {
        _LINEAR: partial(GatedDeltaNet, eps=eps, **_DELTA_NET.read(config)),
        FULL: llama.attention(config, OutputGateAttention, head_norm=norm),
    }
    kinds = per_layer(config, "layer_types", lambda layer: _LINEAR if (layer + 1) % interval else FULL, list(mixers))
    blocks = [llama.block(config, mixers[kind], norm=norm, mlp=mlp) for kind, mlp in zip(kinds, mlps, strict=True)]
    return llama.model(config, blocks, norm=norm, positions=rotary.read(config, may_be_partial=True))


def to_model(config: Config) -> GPTFactory:
    return model(config, [llama.mlp(config)] * config["num_hidden_layers"])


def to_config(net: NetOptions) -> Config:
    delta_net = _DELTA_NET.write(net, "block.attn")
    kinds = [_LINEAR if layer["attn"] == GatedDeltaNet.__name__ else FULL for layer in net.layers]
    config = given(**llama.common_config(net), **llama.attention_bias(net), **delta_net, layer_types=kinds)
    return {"partial_rotary_factor": 1.0} | config


def beta_and_decay(mixer: Any) -> list[Projection]:
    return split(mixer.beta_decay_proj, [mixer.n_value_heads] * 2)


def _projections(mixer: Any) -> dict[str, Table]:
    qkv, gate = split(mixer.in_proj, [2 * mixer.d_keys + mixer.d_values, mixer.d_values])
    beta, decay = beta_and_decay(mixer)
    return {"in_proj_qkv": qkv, "in_proj_z": gate, "in_proj_b": beta, "in_proj_a": decay}


def layer_table(block: Any, projections: Callable[[Any], dict[str, Table]] = _projections) -> Table:
    """`projections` names a Gated DeltaNet's input projections, which Qwen3-Next lays out in another way."""
    mixer = block.attn
    layer = {"input_layernorm": block.ln1, "post_attention_layernorm": block.ln2, "mlp": qwen3_moe.mlp_table(block.mlp)}
    if isinstance(mixer, GatedDeltaNet):
        layer["linear_attn"] = projections(mixer) | {
            "conv1d": mixer.conv,
            "dt_bias": mixer.decay.step_bias,
            "A_log": mixer.decay.log_rate,
            "norm": mixer.norm,
            "out_proj": mixer.out_proj,
        }
    else:
        by_head = interleave(llama.qkv(mixer)[0], mixer.gate_proj.state_dict(), groups=mixer.heads[0])
        layer["self_attn"] = llama.attention_table(mixer) | {"q_proj": by_head}
    return layer


Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    to_model,
    to_config,
    layer_table,
    DEFAULTS,
    skipped=SKIPPED,
    multimodal="qwen3_5",
).register()
