"""Qwen3-Next: the mixers that Qwen3.5 kept, with hundreds of experts and a gated shared one."""

from functools import partial
from typing import Any

from zoo.io.families import qwen3_5_moe_text, qwen3_5_text
from zoo.io.families.family import Family
from zoo.io.families.table import Table, interleave, split

_DEFAULTS = qwen3_5_moe_text.DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10}


def _projections(mixer: Any) -> dict[str, Table]:
    """Their rows go key head by key head."""
    qkv_gate = split(mixer.in_proj, [mixer.d_keys, mixer.d_keys, mixer.d_values, mixer.d_values])
    return {
        "in_proj_qkvz": interleave(*qkv_gate, groups=mixer.n_key_heads),
        "in_proj_ba": interleave(*qwen3_5_text.beta_and_decay(mixer), groups=mixer.n_key_heads),
    }


Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    qwen3_5_moe_text.model,
    qwen3_5_moe_text.model_config,
    partial(qwen3_5_text.layer_table, projections=_projections),
    _DEFAULTS,
    skipped=qwen3_5_text.SKIPPED,
).register()
