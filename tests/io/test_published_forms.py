"""Configs and folders in the forms in which models were published, which transformers no longer writes itself."""

import json
import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import zoo
from tests.io.cases import tiny_config
from tests.io.oracle import assert_same_logits, edit_config, save_random
from zoo import deferred

SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLD_SPELLINGS = [
    ("llama", {}),  # the first ones name neither key heads nor theta
    ("llama", {"rope_theta": 50, "rope_scaling": None, "pretraining_tp": 1}),
    ("llama", {"rope_theta": 50.0, "rope_scaling": LLAMA3}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ("llama", {"rope_theta": 50.0, "rope_scaling": {"type": "yarn", "factor": 4.0, "finetuned": True}}),
    ("mistral", {"num_key_value_heads": 2, "sliding_window": None, "head_dim": None}),
    ("qwen2", {"num_key_value_heads": 2, "sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}),
    ("qwen2", {"num_key_value_heads": 2, "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ("qwen3", {"num_key_value_heads": 2, "rope_theta": 50, "rope_scaling": STRETCH | {"rope_type": "yarn"}}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50, "hidden_act": "gelu_fast"}),
    ("gemma2", {"head_dim": 8, "hidden_act": "gelu", "sliding_window": 4, "sliding_window_size": 4}),
    (
        "gemma3_text",
        {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2, "rope_local_base_freq": 10, "rope_theta": 90}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    ("olmo3", {"sliding_window": 4, "rope_theta": 500_000, "rope_scaling": STRETCH | {"rope_type": "yarn"}}),
    ("smollm3", {"no_rope_layer_interval": 2, "rope_theta": 50.0}),
    ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 64, "sliding_window": 7}),
    ("granite", {"attention_multiplier": 0.25, "embedding_multiplier": 12, "logits_scaling": 8}),
]


@pytest.mark.parametrize(("name", "options"), OLD_SPELLINGS)
def test_an_old_spelling_means_what_it_means_to_transformers(name, options):
    text = json.dumps(SIZES | options | {"model_type": name})
    Path("config.json").write_text(text)
    theirs = save_random(transformers.AutoConfig.from_pretrained("."))
    Path("source/config.json").write_text(text)
    tokens = torch.randint(256, (1, 24))
    assert_same_logits(zoo.load("source")[0](tokens), theirs(tokens).logits)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_inside_a_multimodal_gemma(prefix, tied):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text", final_logit_softcapping=None, tie_word_embeddings=tied),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    theirs = save_random(config, auto=transformers.AutoModelForImageTextToText)
    weights = load_file("source/model.safetensors")
    assert any("vision_tower" in key for key in weights) and any("language_model.model." in key for key in weights)
    save_file({key.replace("language_model.model.", prefix): value.clone() for key, value in weights.items()}, "new")
    Path("new").replace("source/model.safetensors")
    tokens = torch.randint(256, (1, 24))
    assert_same_logits(zoo.load("source")[0](tokens), theirs(tokens).logits)

    edit_config("source", text_config=config.text_config.to_dict() | {"quantization_config": {"bits": 4}})
    with pytest.raises(ValueError, match="quantization_config"):
        zoo.load("source")


def test_a_special_token_beyond_the_embedding_is_left_out_but_a_word_is_refused():
    save_random(tiny_config("gemma3_text"))
    tokenizer = tokenizers.Tokenizer.from_file("source/tokenizer.json")
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save("source/tokenizer.json")
    loaded = zoo.load("source")[1]
    assert (loaded.vocab_size, loaded.end_of_text) == (257, 256)

    tokenizer.add_tokens(["word"])
    tokenizer.save("source/tokenizer.json")
    with pytest.raises(ValueError, match="259 ids, but the model only 257"):
        zoo.load("source")


@pytest.mark.parametrize("kept", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_head_is_stored_under_either_name_or_both(kept):
    theirs = save_random(tiny_config("llama", tie_word_embeddings=True))
    weights = {key: value.clone() for key, value in load_file("source/model.safetensors").items()}
    shared = weights.pop("model.embed_tokens.weight")
    save_file(weights | {f"{name}.weight": shared.clone() for name in kept}, "source/model.safetensors")
    net, tokens = zoo.load("source")[0], torch.randint(256, (1, 8))
    assert net.head.weight is net.embedding.weight
    assert_same_logits(net(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_refused_though_the_config_is_silent(dtype):
    save_random(tiny_config("llama"))
    weights = {key: value.clone() for key, value in load_file("source/model.safetensors").items()}
    key = "model.layers.0.mlp.down_proj.weight"
    save_file(weights | {key: weights[key].to(dtype)}, "source/model.safetensors")
    with pytest.raises(ValueError, match=f"{key} is quantised"):
        zoo.load("source")


def save_pickled(n_files=1, **options):
    """As transformers once did: the state dict by `torch.save`, with a tied head under both names."""
    theirs = save_random(tiny_config("gpt2", tie_word_embeddings=True))
    Path("source/model.safetensors").unlink()
    weights = theirs.state_dict() | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    names = [f"pytorch_model-{n}.bin" for n in range(n_files)] if n_files > 1 else ["pytorch_model.bin"]
    files = {key: names[number % n_files] for number, key in enumerate(weights)}
    for name in names:
        torch.save({key: weights[key] for key in weights if files[key] == name}, f"source/{name}", **options)
    if n_files > 1:
        Path("source/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return theirs


@pytest.mark.parametrize(("n_files", "is_zip"), [(1, True), (3, True), (1, False)])
def test_pytorch_model_bin_opens_and_also_deferred(n_files, is_zip, monkeypatch):
    monkeypatch.setattr(deferred, "LARGE", 600)
    theirs, tokens = save_pickled(n_files, _use_new_zipfile_serialization=is_zip), torch.randint(256, (1, 8))
    assert_same_logits(zoo.load("source")[0](tokens), theirs(tokens).logits)
    with zoo.defer_weights():
        net = zoo.load("source")[0]
    assert_same_logits(net(tokens), theirs(tokens).logits)
    assert net.embedding.weight.memory.values is None


@pytest.mark.slow
def test_a_lora_run_keeps_a_base_of_pickled_shards(corpus, zoo_command):
    save_pickled(3)
    tune = ["fit", "--model.pretrained=source", f"--data.path={corpus}", "--model.lora.rank=2"]
    zoo_command(*tune, "--trainer.max_steps=1", "--trainer.default_root_dir=run")
    before = zoo.load("run")[0].state_dict()
    Path("source").rename("gone")
    torch.testing.assert_close(zoo.load("run")[0].state_dict(), before, rtol=0, atol=0)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("contents", "message"),
    [({"wte.weight": MakesAFolder()}, "objects other than tensors"), ({"model": {}}, "no state dict")],
)
def test_a_pickle_of_anything_but_tensors_is_refused_and_not_run(contents, message):
    save_pickled()
    torch.save(contents, "source/pytorch_model.bin")
    with pytest.raises(ValueError, match=message):
        zoo.load("source")
    assert not Path("made").exists()


@pytest.mark.parametrize("size", [0, 5000])
def test_a_pickle_that_was_cut_short_is_called_damaged(size):
    save_pickled()
    os.truncate("source/pytorch_model.bin", size)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged"):
        zoo.load("source")
