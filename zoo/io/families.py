"""How the GPT-2 and Llama families of transformers map onto our parts: their settings and their weights' names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from zoo.components.attention import GroupedQueryAttention
from zoo.components.block import TransformerDecoderBlock
from zoo.components.feedforward import MLP, SwiGLU
from zoo.components.norms import LayerNorm, RMSNorm
from zoo.components.positions import Llama3RotaryPositions, RotaryPositions
from zoo.components.roles import PositionsSlot
from zoo.errors import ZooError
from zoo.models.gpt import GPT

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str
    prefix: str  # of every weight but the head's; some files leave it out
    keys: dict[str, str]  # our name -> theirs; "{}" is the layer, "*" weight or bias, and "+" joins matrices by rows
    transposed: bool  # whether the blocks' matrices are stored as (in, out)
    stale: tuple[str, ...]  # buffers that old files hold and nothing reads
    to_model: Callable[[Settings], partial[GPT]]  # from their config.json
    to_config: Callable[[Settings], Settings]  # from our options, flattened; the caller checks that nothing was lost


def _require(config: Settings, key: str, *supported: Any) -> Any:
    """The value of an option, of which we support only some. The first of those is the family's default."""
    value = config.get(key, supported[0])
    if value not in supported:
        raise ZooError(f"{key} = {value!r} is not supported, only {' or '.join(map(repr, supported))}.")
    return value


_GPT2_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "n_embd",
    "n_heads": "n_head",
    "n_layers": "n_layer",
    "context_length": "n_positions",
}
_GPT2_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu2": "relu2"}


def _gpt2_model(config: Settings) -> partial[GPT]:
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    _require(config, "add_cross_attention", False)
    activation: Any = _GPT2_ACTIVATIONS[_require(config, "activation_function", *_GPT2_ACTIVATIONS)]
    norm = partial(LayerNorm, eps=config.get("layer_norm_epsilon", 1e-5))
    return partial(
        GPT,
        **{ours: config[theirs] for ours, theirs in _GPT2_SIZES.items()},
        d_ff=config.get("n_inner"),
        block=partial(TransformerDecoderBlock, norm=norm, mlp=partial(MLP, activation=activation)),
        norm=norm,
        tie_head=config.get("tie_word_embeddings", True),
    )


def _gpt2_config(net: Settings) -> Settings:
    activation = net.get("block.mlp.activation", "gelu")
    return {theirs: net[ours] for ours, theirs in _GPT2_SIZES.items()} | {
        "n_inner": net["d_ff"],
        "activation_function": next(theirs for theirs, ours in _GPT2_ACTIVATIONS.items() if ours == activation),
        "layer_norm_epsilon": net.get("norm.eps", 1e-5),
        "tie_word_embeddings": net["tie_head"],
        "embd_pdrop": net["dropout"],
        "resid_pdrop": net["dropout"],
        "attn_pdrop": 0.0,
    }


_LLAMA_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "d_ff": "intermediate_size",
}
_LLAMA3_ROTARY = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context_length": "original_max_position_embeddings",
}


def _llama_model(config: Settings) -> partial[GPT]:
    _require(config, "hidden_act", "silu")
    _require(config, "rope_interleaved", False)
    # Older files spell these as rope_theta and rope_scaling, and the oldest say "type" for "rope_type".
    rotary = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    rotary.setdefault("rope_type", rotary.get("type", "default"))
    _require(rotary, "partial_rotary_factor", 1.0, None)
    theta = float(rotary.get("rope_theta", 10_000))
    positions: PositionsSlot = partial(RotaryPositions, theta=theta)
    if _require(rotary, "rope_type", "default", "llama3") == "llama3":
        scaling = {ours: rotary[theirs] for ours, theirs in _LLAMA3_ROTARY.items()}
        positions = partial(Llama3RotaryPositions, theta=theta, **scaling)

    norm = partial(RMSNorm, eps=config.get("rms_norm_eps", 1e-6))
    attn = partial(
        GroupedQueryAttention,
        n_kv_heads=config.get("num_key_value_heads"),
        head_dim=config.get("head_dim"),
        bias=config.get("attention_bias", False),
    )
    mlp = partial(SwiGLU, bias=config.get("mlp_bias", False))
    return partial(
        GPT,
        **{ours: config[theirs] for ours, theirs in _LLAMA_SIZES.items()},
        block=partial(TransformerDecoderBlock, norm=norm, attn=attn, mlp=mlp),
        positions=positions,
        norm=norm,
        tie_head=config.get("tie_word_embeddings", False),
    )


def _llama_config(net: Settings) -> Settings:
    theta, scaling = net.get("positions.theta", 10_000.0), None
    if net["positions"] == Llama3RotaryPositions.__name__:
        scaling = {"rope_type": "llama3"} | {
            theirs: net[f"positions.{ours}"] for ours, theirs in _LLAMA3_ROTARY.items()
        }
    return {theirs: net[ours] for ours, theirs in _LLAMA_SIZES.items()} | {
        "num_key_value_heads": net["block.attn.n_kv_heads"],
        "head_dim": net["block.attn.head_dim"],
        "attention_bias": net.get("block.attn.bias", False),
        "mlp_bias": net.get("block.mlp.bias", False),
        "hidden_act": "silu",
        "rms_norm_eps": net.get("norm.eps", 1e-6),
        "rope_theta": theta,  # the older spelling, which every version of transformers reads
        "rope_scaling": scaling,
        "tie_word_embeddings": net["tie_head"],
    }


FAMILIES = {
    "gpt2": Family(
        architecture="GPT2LMHeadModel",
        prefix="transformer.",
        keys={
            "embedding.*": "wte.*",
            "positions.table.*": "wpe.*",
            "blocks.{}.ln1.*": "h.{}.ln_1.*",
            "blocks.{}.attn.in_proj_*": "h.{}.attn.c_attn.*",
            "blocks.{}.attn.out_proj.*": "h.{}.attn.c_proj.*",
            "blocks.{}.ln2.*": "h.{}.ln_2.*",
            "blocks.{}.mlp.0.*": "h.{}.mlp.c_fc.*",
            "blocks.{}.mlp.2.*": "h.{}.mlp.c_proj.*",
            "norm.*": "ln_f.*",
            "head.*": "lm_head.*",
        },
        transposed=True,
        stale=(".attn.bias", ".attn.masked_bias"),
        to_model=_gpt2_model,
        to_config=_gpt2_config,
    ),
    "llama": Family(
        architecture="LlamaForCausalLM",
        prefix="model.",
        keys={
            "embedding.*": "embed_tokens.*",
            "blocks.{}.ln1.*": "layers.{}.input_layernorm.*",
            "blocks.{}.attn.qkv_proj.*": "+".join(f"layers.{{}}.self_attn.{part}_proj.*" for part in "qkv"),
            "blocks.{}.attn.out_proj.*": "layers.{}.self_attn.o_proj.*",
            "blocks.{}.ln2.*": "layers.{}.post_attention_layernorm.*",
            "blocks.{}.mlp.gate_up_proj.*": "layers.{}.mlp.gate_proj.*+layers.{}.mlp.up_proj.*",
            "blocks.{}.mlp.down_proj.*": "layers.{}.mlp.down_proj.*",
            "norm.*": "norm.*",
            "head.*": "lm_head.*",
        },
        transposed=False,
        stale=(".rotary_emb.inv_freq",),
        to_model=_llama_model,
        to_config=_llama_config,
    ),
}


def their_keys(family: Family, key: str) -> list[str]:
    """The names, without the family's prefix, of the tensors that make up one of ours."""
    layer = key.split(".")[1]
    kind = "bias" if key.endswith("bias") else "weight"
    table = {ours.replace("{}", layer).replace("*", kind): theirs for ours, theirs in family.keys.items()}
    return table[key].replace("{}", layer).replace("*", kind).split("+")
