"""Gemma 4: Gemma 3 with plain gains, a norm on values, and wider heads in the global layers.

The small models add an embedding for each layer, and reuse keys and values in their later layers. The large ones take
the global layers' values from the keys' projection, and one has experts beside its MLPs.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from zoo.components.gemma4 import (
    Gemma4DecoderBlock,
    NormedMixtureOfExperts,
    NormedSoftmaxRouter,
    SharedKVAttention,
    ValueNormAttention,
)
from zoo.components.positions import ProportionalRotaryPositions
from zoo.components.roles import AttentionSlot, FeedForwardSlot, PositionsSlot
from zoo.errors import ZooError
from zoo.io.families import gemma2, llama, mixtral, rotary
from zoo.io.families.family import (
    FULL,
    SLIDING,
    TEXT_MODELS,
    Config,
    Family,
    GPTFactory,
    NetOptions,
    given,
    require,
    windows,
    windows_config,
)
from zoo.io.families.table import Table

_EXPERTS = {"n_experts": "num_experts", "top_k": "top_k_experts", "d_expert": "moe_intermediate_size"}
_DEFAULTS = gemma2.DEFAULTS | {
    "sliding_window": 512,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "enable_moe_block": False,
    "final_logit_softcapping": None,
}
_DEFAULT_ROPES: Config = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}


def to_model(config: Config) -> GPTFactory:
    require(config, "use_bidirectional_attention", None, "vision")  # "vision" leaves text causal
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    if d_embedding := config["hidden_size_per_layer_input"] or None:
        require(config, "vocab_size_per_layer_input", config["vocab_size"])
    block = partial(
        Gemma4DecoderBlock,
        norm=llama.norm(config),
        mlp=llama.mlp(config, key="hidden_activation"),
        d_layer_embedding=d_embedding,
        experts=_experts(config) if config["enable_moe_block"] else None,
    )
    # transformers makes the last layer global, whatever layer_types says.
    layer_windows = [*windows(config, lambda layer: (layer + 1) % 6 > 0)[:-1], None]
    n_own = len(layer_windows) - config["num_kv_shared_layers"]
    if not 0 < n_own <= len(layer_windows) or set(layer_windows[:n_own]) != set(layer_windows):
        raise ZooError("num_kv_shared_layers must leave a layer of each kind with keys and values of its own.")
    blocks = [
        partial(
            block,
            attn=_attention(config, layer_windows, layer, n_own),
            d_ff_multiple=2 if config["use_double_wide_mlp"] and layer >= n_own else 1,
        )
        for layer in range(len(layer_windows))
    ]
    scales = {"embedding_scale": config["hidden_size"] ** 0.5, "logit_cap": config["final_logit_softcapping"]}
    return llama.model(config, blocks, positions=_positions(config, SLIDING), **scales)


def _attention(config: Config, layer_windows: list[int | None], layer: int, n_own: int) -> AttentionSlot:
    """The first `n_own` layers have keys and values. The others reuse those of the last such layer of their kind."""
    window = layer_windows[layer]
    tie_values = config["attention_k_eq_v"] and not window
    if "per_layer_config" in config:
        changes = {int(number): values for number, values in (config["per_layer_config"] or {}).items()}
        config = config | changes.get(layer, {})
    elif not window:  # as published files have it
        n_kv_heads = config["num_global_key_value_heads"] if tie_values else None
        config = config | given(head_dim=config["global_head_dim"], num_key_value_heads=n_kv_heads)
    options = {"window": window, "positions": None if window else _positions(config, FULL), "tie_values": tie_values}
    options |= {"head_norm": llama.norm(config), "eps": config["rms_norm_eps"], "scale": 1.0}
    if window in layer_windows[n_own:] and window not in layer_windows[layer + 1 : n_own]:
        return llama.attention(config, SharedKVAttention, reuse=layer >= n_own, **options)
    return llama.attention(config, ValueNormAttention, **options)


def _positions(config: Config, kind: str) -> PositionsSlot:
    rope = (config.get("rope_parameters") or _DEFAULT_ROPES)[kind]
    if rope.get("rope_type") != "proportional":
        return rotary.read(config | {"rope_parameters": rope, "rope_scaling": None})
    require(rope, "factor", 1.0)
    fraction = rope.get("partial_rotary_factor", 1.0)
    return partial(ProportionalRotaryPositions, theta=float(rope["rope_theta"]), fraction=float(fraction))


def _experts(config: Config) -> FeedForwardSlot:
    eps = config["rms_norm_eps"]
    sizes = {ours: config[theirs] for ours, theirs in _EXPERTS.items()}
    return partial(NormedMixtureOfExperts, router=partial(NormedSoftmaxRouter, eps=eps), eps=eps, **sizes)


def to_config(net: NetOptions) -> Config:
    last = net.layers[-1]
    local = next((layer for layer in net.layers if layer["attn.window"]), last)
    ropes = rotary.write_by_window(net)["rope_parameters"]
    for kind, layer in ((SLIDING, local), (FULL, last)):
        if fraction := layer["attn.positions.fraction"]:
            ropes[kind] |= {"rope_type": "proportional", "partial_rotary_factor": fraction}
    config = llama.sizes_config(net) | llama.attention_bias(net)
    config |= windows_config(net) | {theirs: net[f"block.experts.{ours}"] for ours, theirs in _EXPERTS.items()}
    return config | {
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": net["norm.eps"],
        "rope_parameters": ropes,
        "sliding_window": local["attn.window"] or net["context_length"],  # transformers needs one, used or not
        "head_dim": local["attn.head_dim"],
        "num_key_value_heads": local["attn.n_kv_heads"],
        "global_head_dim": last["attn.head_dim"],
        "num_global_key_value_heads": last["attn.n_kv_heads"],
        "attention_k_eq_v": bool(last["attn.tie_values"]),
        "num_kv_shared_layers": sum(bool(layer["attn.reuse"]) for layer in net.layers),
        "use_double_wide_mlp": last["d_ff_multiple"] == 2,
        "hidden_size_per_layer_input": last["d_layer_embedding"] or 0,
        "vocab_size_per_layer_input": net["vocab_size"],
        "enable_moe_block": bool(last["experts"]),
        "final_logit_softcapping": net["logit_cap"],
    }


def _layer_table(block: Any) -> Table:
    table = gemma2.layer_table(block) | {"layer_scalar": block.output_scale}
    if block.d_layer_embedding:
        table |= {
            "per_layer_input_gate": block.embedding_gate,
            "per_layer_projection": block.embedding_proj,
            "post_per_layer_input_norm": block.embedding_out_norm,
        }
    if block.experts:
        router = block.experts.router
        table |= {
            "router": {
                "proj.weight": router.weight,
                "scale": router.norm.weight,
                "per_expert_scale": router.expert_scales,
            },
            "experts": mixtral.stacked(block.experts),
            "pre_feedforward_layernorm_2": block.experts.norm,
            "post_feedforward_layernorm_1": block.dense_norm,
            "post_feedforward_layernorm_2": block.experts_norm,
        }
    return table


def _model_table(net: Any) -> dict[str, Table]:
    if not net.blocks[0].d_layer_embedding:
        return {}
    return {
        "embed_tokens_per_layer": net.layer_embeddings.table,
        "per_layer_model_projection": net.layer_embeddings.projection,
        "per_layer_projection_norm": net.layer_embeddings.norm,
    }


def _unused(net: Any) -> list[str]:
    """Published files hold weights for keys and values even in the layers that reuse another's."""
    layers = [layer for layer, block in enumerate(net.blocks) if getattr(block.attn, "reuse", False)]
    return [f"layers.{layer}.self_attn.{name}.weight" for layer in layers for name in ("k_proj", "v_proj", "k_norm")]


_FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    to_model,
    to_config,
    _layer_table,
    _DEFAULTS,
    model_table=_model_table,
    unused=_unused,
    skipped=r"^(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\.",
    multimodal="gemma4",
    layer_options=("head_dim", "num_key_value_heads"),
)
_FAMILY.register()
# The 12B model has a type of its own, whose language model differs only in its defaults.
TEXT_MODELS["gemma4_unified"] = replace(
    _FAMILY, defaults=_DEFAULTS | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
)
