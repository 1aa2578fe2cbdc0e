"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or ungated experts alone. It has no positions."""

from collections import defaultdict
from functools import partial
from typing import Any

from zoo.components.attention import GroupedQueryAttention
from zoo.components.block_variants import FeedForwardBlock, MixerBlock
from zoo.components.experts import LatentMixtureOfExperts, UngatedMixtureOfExperts
from zoo.components.feedforward import MLP
from zoo.components.norms import RMSNorm
from zoo.components.positions import NoPositions
from zoo.components.recurrent import Mamba2
from zoo.components.roles import BlockSlot, FeedForwardSlot
from zoo.components.routers import SigmoidRouter
from zoo.io.families import deepseek_v3, llama, mamba2
from zoo.io.families.family import Config, Family, GPTFactory, NetOptions, OptionTable, given, require
from zoo.io.families.table import Either, Table

# A layer's letter in `hybrid_override_pattern`, by its name in the newer `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_OTHER_SPELLINGS = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}

_MAMBA = OptionTable(
    n_value_heads=("mamba_num_heads", 128),
    head_dim=("mamba_head_dim", 64),
    state_size=("ssm_state_size", 128),
    n_groups=("n_groups", 8),
    kernel_size=("conv_kernel", 4),
    bias=("use_bias", False),
    conv_bias=("use_conv_bias", True),
)
_ATTENTION = OptionTable(n_kv_heads=("num_key_value_heads", 8), head_dim=("head_dim", 128))
_MLP = OptionTable(bias=("mlp_bias", False))
_EXPERTS = OptionTable(
    n_experts=("n_routed_experts", 8),
    top_k=("num_experts_per_tok", 2),
    d_expert=("moe_intermediate_size", 7688),
    d_shared=("moe_shared_expert_intermediate_size", 7688),
)
_DEFAULTS = _MAMBA.defaults | _ATTENTION.defaults | _MLP.defaults | _EXPERTS.defaults
_DEFAULTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
_DEFAULTS |= {"layer_norm_epsilon": 1e-5, "moe_latent_size": None, "tie_word_embeddings": False}


def to_model(config: Config) -> GPTFactory:
    config = config | {name: config[other] for other, name in _OTHER_SPELLINGS.items() if other in config}
    require(config, "mamba_hidden_act", "silu", "swish")
    require(config, "mlp_hidden_act", "relu2")
    require(config, "time_step_limit", *mamba2.UNLIMITED)
    require(config, "attention_bias", False)
    require(config, "sliding_window", None)
    require(config, "tie_word_embeddings", False)  # transformers never ties this family's head
    letters, eps = _letters(config), config["layer_norm_epsilon"]
    norm = partial(RMSNorm, eps=eps)
    mixer, feed_forward = partial(MixerBlock, norm=norm), partial(FeedForwardBlock, norm=norm)
    blocks: dict[str, BlockSlot] = {
        "M": partial(mixer, attn=partial(Mamba2, eps=eps, **_MAMBA.read(config))),
        "*": partial(mixer, attn=partial(GroupedQueryAttention, bias=False, **_ATTENTION.read(config))),
        "-": partial(feed_forward, mlp=partial(MLP, activation="relu2", **_MLP.read(config))),
    }
    if "E" in letters:
        blocks["E"] = partial(feed_forward, mlp=_experts(config))
    config |= {"num_hidden_layers": len(letters)}
    return llama.model(config, [blocks[letter] for letter in letters], norm=norm, positions=NoPositions)


def _letters(config: Config) -> list[str]:
    if not config.get("layers_block_type") and (letters := config.get(key := "hybrid_override_pattern")):
        return [require({key: letter}, key, *"M*-E") for letter in letters]
    key = "layers_block_type"
    return [_LETTERS[require({key: kind}, key, *_LETTERS)] for kind in config[key]]


def _experts(config: Config) -> FeedForwardSlot:
    require(config, "n_shared_experts", 1)
    require(config, "mlp_bias", False)  # the shared experts would have biases, and the others none
    options, router = _EXPERTS.read(config), partial(SigmoidRouter, **deepseek_v3.ROUTER.read(config))
    if config["moe_latent_size"] is None:
        return partial(UngatedMixtureOfExperts, router=router, **options)
    return partial(LatentMixtureOfExperts, d_latent=config["moe_latent_size"], router=router, **options)


def to_config(net: NetOptions) -> Config:
    first = defaultdict(NetOptions, {_letter(layer): layer for layer in reversed(net.layers)})  # of each kind
    return given(
        **llama.sizes_config(net) | {"tie_word_embeddings": False},
        hybrid_override_pattern="".join(map(_letter, net.layers)),
        layer_norm_epsilon=net["norm.eps"],
        moe_latent_size=net["block.mlp.d_latent"],
        **_MAMBA.write(first["M"], "attn"),
        **_ATTENTION.write(first["*"], "attn"),
        **_MLP.write(first["-"], "mlp"),
        **_EXPERTS.write(first["E"], "mlp"),
        **deepseek_v3.ROUTER.write(first["E"], "mlp.router"),
    )


def _letter(layer: NetOptions) -> str:
    if layer["attn"]:
        return "M" if layer["attn"] == Mamba2.__name__ else "*"
    return "E" if layer["mlp.n_experts"] else "-"


def _layer(block: Any) -> Table:
    """They call whatever a layer holds its mixer."""
    if isinstance(block, FeedForwardBlock):
        mixer = _mlp_table(block.mlp) if isinstance(block.mlp, MLP) else _experts_table(block.mlp)
    else:
        mixer = mamba2.mixer_table(block.attn) if isinstance(block.attn, Mamba2) else llama.attention_table(block.attn)
    return {"norm": block.ln1, "mixer": mixer}


def _mlp_table(mlp: Any) -> Table:
    return {"up_proj": mlp[0], "down_proj": mlp[2]}


def _experts_table(mlp: Any) -> Table:
    stacked = {"up_proj": mlp.up_proj.weight, "down_proj": mlp.down_proj.weight}
    separate = [{f"{name}.weight": stack[expert] for name, stack in stacked.items()} for expert in range(mlp.n_experts)]
    table: dict[str, Table] = {
        "gate": {"weight": mlp.router.weight, "e_score_correction_bias": mlp.router.balancing_bias},
        "experts": Either(separate, stacked),
        "shared_experts": _mlp_table(mlp.shared),
    }
    if isinstance(mlp, LatentMixtureOfExperts):
        table |= {"fc1_latent_proj": mlp.to_latent, "fc2_latent_proj": mlp.from_latent}
    return table


Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    to_model,
    to_config,
    _layer,
    _DEFAULTS,
    prefix="backbone.",
    embedding="embeddings",
    norm="norm_f",
    skipped=r"^mtp\.",  # layers that predict further tokens
    in_fp32=("e_score_correction_bias", "gate.weight"),
    loaded_prefix="model.",
    not_in_peft=(".out_proj.weight",),
).register()
