"""OLMo 2: norms on what each branch puts out, and on the queries and keys of all heads together."""

from functools import partial
from typing import Any

from zoo.components.attention_variants import FullNormAttention
from zoo.components.roles import BlockSlot
from zoo.components.wirings import OutputNormDecoderBlock
from zoo.io.families import llama
from zoo.io.families.family import Config, Family
from zoo.io.families.settings import Settings
from zoo.io.families.table import Table
from zoo.models.gpt import GPT

DEFAULTS = llama.DEFAULTS | {"rms_norm_eps": 1e-5}


def block(config: Config, **attention: Any) -> BlockSlot:
    attn = llama.attention(config, FullNormAttention, norm=llama.norm(config), **attention)
    return llama.block(config, attn, OutputNormDecoderBlock)


def to_model(config: Config) -> partial[GPT]:
    return llama.model(config, [block(config)])


def to_config(net: Settings) -> Config:
    return llama.common_config(net) | llama.attention_bias(net)


def _layer(block: Any) -> Table:
    return {
        "self_attn": llama.attention_table(block.attn),
        "post_attention_layernorm": block.ln1,
        "mlp": llama.mlp_table(block.mlp),
        "post_feedforward_layernorm": block.ln2,
    }


table = partial(llama.table, layer=_layer)

Family("olmo2", "Olmo2ForCausalLM", to_model, to_config, table, DEFAULTS).register()
