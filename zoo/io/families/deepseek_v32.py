"""DeepSeek-V3.2: V3 with an indexer in each layer, which picks the keys that a query sees."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from zoo.components.sparse_attention import Indexer, IndexerSlot, SparseLatentAttention
from zoo.errors import ZooError
from zoo.io.families import deepseek_v3, glm4_moe_lite
from zoo.io.families.family import Config, GPTFactory, NetOptions, require
from zoo.io.families.table import Table

_DEFAULTS = deepseek_v3.FAMILY.defaults | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}


def indexer(config: Config, *, interleaved: bool) -> IndexerSlot:
    """Each family rotates its indexer in one way, whatever its config says."""
    require(config, "indexer_rope_interleave", interleaved)
    if (unrotated_dim := config["index_head_dim"] - config["qk_rope_head_dim"]) < 0:
        raise ZooError(f"index_head_dim = {config['index_head_dim']} must be at least qk_rope_head_dim.")
    sizes = {"top_k": config["index_topk"], "n_heads": config["index_n_heads"], "unrotated_dim": unrotated_dim}
    return partial(Indexer, **sizes, interleaved=interleaved)


def model(config: Config, indexers: Sequence[IndexerSlot | None]) -> GPTFactory:
    require(config, "rope_interleave", True)
    if not config["q_lora_rank"]:
        raise ZooError("q_lora_rank must be set, since the indexer reads the queries' latent.")
    attns = [deepseek_v3.attention(config, SparseLatentAttention, indexer=one) for one in indexers]
    return deepseek_v3.model(config, attns, glm4_moe_lite.dense_layers(config))


def to_model(config: Config) -> GPTFactory:
    return model(config, [indexer(config, interleaved=False)] * config["num_hidden_layers"])


def to_config(net: NetOptions) -> Config:
    return glm4_moe_lite.to_config(net) | {
        "rope_interleave": True,
        "index_topk": net["block.attn.indexer.top_k"],
        "index_n_heads": net["block.attn.indexer.n_heads"],
        "index_head_dim": net["block.attn.indexer.unrotated_dim"] + net["block.attn.rotary_dim"],
    }


def _layer_table(block: Any) -> Table:
    own = block.attn.indexer
    table = own and {"wq_b": own.q_proj, "wk": own.k_proj, "k_norm": own.k_norm, "weights_proj": own.weights_proj}
    return deepseek_v3.layer_table(block) | {"self_attn.indexer": table}


FAMILY = replace(
    deepseek_v3.FAMILY,
    name="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    to_model=to_model,
    to_config=to_config,
    layer_table=_layer_table,
    defaults=_DEFAULTS,
)
FAMILY.register()
