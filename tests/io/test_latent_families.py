"""What is peculiar to the families that build on DeepSeek-V3."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zoo
from tests.io.cases import tiny_config
from tests.io.oracle import assert_same_logits, edit_config, open_export, save_random
from tests.io.test_mixer_families import TOKENS, assert_opens_as, model
from zoo.data.tokenizers import ByteTokenizer
from zoo.io.export import export
from zoo.io.huggingface import family_and_description
from zoo.models.build import skeleton

FILE = "source/model.safetensors"


def written(config):
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layers", ["layers", "blocks"], ids=["as published", "as transformers saves it"])
def test_reads_the_text_model_inside_kimi_k25(tied, layers):
    text = tiny_config("deepseek_v3", q_lora_rank=12, tie_word_embeddings=tied).to_dict()
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=vision, projection_hidden_size=8, tie_word_embeddings=tied
    )
    theirs = save_random(config, auto=transformers.AutoModelForImageTextToText)
    stored = {key.replace("model.blocks.", f"model.{layers}."): value.clone() for key, value in load_file(FILE).items()}
    assert f"language_model.model.{layers}.0.input_layernorm.weight" in stored
    save_file(stored, FILE)
    assert_opens_as(theirs)


@pytest.mark.parametrize("name", ["glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"])
def test_the_layer_that_predicts_further_tokens_is_left_out(name):
    theirs = save_random(tiny_config(name))
    extra = {"model.layers.3.eh_proj.weight": torch.ones(3)}
    save_file({key: value.clone() for key, value in load_file(FILE).items()} | extra, FILE)
    assert_opens_as(theirs)


@pytest.mark.parametrize(
    ("spelling", "kinds"),
    [
        ({"index_topk_pattern": "FSF"}, ["full", "shared", "full"]),
        ({"index_topk_freq": 2}, ["full", "full", "shared"]),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, ["full", "shared", "shared"]),
    ],
)
def test_each_spelling_of_shared_indexers_means_what_it_does_to_transformers(spelling, kinds):
    save_random(tiny_config("glm_moe_dsa", indexer_types=kinds))
    edit_config("source", indexer_types=None, **spelling)
    assert_opens_as(open_export("source"))


KIMI_K2 = {
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "billions"),
    [
        ("deepseek_v3", KIMI_K2, 1026),
        ("glm4_moe_lite", {}, 30),  # GLM-4.7-Flash
        ("deepseek_v32", {}, 672),
        ("glm_moe_dsa", {}, 744),  # GLM-5
        ("glm_moe_dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 3}, 743),  # GLM-5.2
    ],
)
def test_published_models_have_as_many_parameters(name, options, billions):
    config = transformers.AutoConfig.for_model(name, **options)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    text = written(config)
    whole = {"model_type": "kimi_k25", "text_config": text | {"model_type": "kimi_k2"}} if options is KIMI_K2 else text
    count = sum(weight.numel() for weight in skeleton(family_and_description(whole)[1]).parameters())
    assert count == theirs.num_parameters() and round(count / 1e9) == billions


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4_moe_lite", "mlp_layer_types", ["dense", "hash", "sparse"]),
        ("glm4_moe_lite", "partial_rotary_factor", 0.5),
        ("deepseek_v32", "q_lora_rank", None),
        ("deepseek_v32", "index_head_dim", 2),
        ("deepseek_v32", "rope_interleave", False),
        ("deepseek_v32", "indexer_rope_interleave", True),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
        ("glm_moe_dsa", "indexer_types", ["shared", "full", "full"]),
    ],
)
def test_what_we_cannot_express_is_refused_by_name(name, key, value):
    with pytest.raises(ValueError, match=key):
        family_and_description(written(tiny_config(name)) | {key: value})


@pytest.mark.parametrize(("name", "interleaved"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_our_own_sparse_models_export_as_their_family(name, interleaved):
    indexer = partial(zoo.Indexer, top_k=5, n_heads=24, interleaved=interleaved)
    norm = partial(zoo.RMSNorm, eps=1e-6)
    net = model(partial(zoo.SparseLatentAttention, q_rank=12, norm=norm, indexer=indexer, indexer_loss=0.1))
    assert export(net, ByteTokenizer(), "out") == name
    assert_same_logits(open_export()(TOKENS, use_cache=False).logits, net(TOKENS))
