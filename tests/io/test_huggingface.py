import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import zoo
from tests.helpers import sharpen
from zoo.data import documents
from zoo.data.corpus import Corpus
from zoo.data.store import open_store
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer
from zoo.inference.text import stream
from zoo.io.export import export

TEXT = "The capital of <|endoftext|> France,\r\n  café 🙂 is"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}

gpt2 = partial(transformers.GPT2Config, vocab_size=257, n_embd=32, n_head=4, n_layer=2, n_positions=64)
llama = partial(
    transformers.LlamaConfig,
    vocab_size=257,
    hidden_size=32,
    intermediate_size=48,
    num_attention_heads=4,
    num_hidden_layers=2,
    max_position_embeddings=64,
)
CONFIGS = {
    "gpt2": gpt2,
    "gpt2 untied": partial(gpt2, tie_word_embeddings=False, activation_function="gelu", n_inner=40),
    "gpt2 epsilon": partial(gpt2, layer_norm_epsilon=0.1),
    "llama": llama,
    "llama tied, grouped": partial(llama, tie_word_embeddings=True, num_key_value_heads=2, head_dim=12),
    "llama biases, epsilon": partial(llama, attention_bias=True, mlp_bias=True, rms_norm_eps=0.1),
    "llama theta": partial(llama, rope_parameters={"rope_type": "default", "rope_theta": 50.0}),
    "llama 3": partial(llama, rope_parameters=dict(LLAMA3)),
}


def save_random(config, folder="source", **options):
    model = sharpen(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, **options)
    ByteTokenizer().as_library().save(f"{folder}/tokenizer.json")
    return model


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not None}))


@torch.no_grad()
def assert_same_model(net, theirs, ids, n_new=12):
    wanted = theirs(torch.tensor([ids])).logits
    assert (net(torch.tensor([ids])) - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=n_new, do_sample=False, eos_token_id=None)
    assert zoo.generate(net, [ids], n_new, temperature=0.0) == [greedy[0, len(ids) :].tolist()]


@pytest.mark.parametrize("make_config", CONFIGS.values(), ids=CONFIGS)
def test_import_matches_transformers_and_export_gives_the_weights_back(make_config):
    theirs = save_random(make_config(), max_shard_size="30KB")
    assert Path("source/model.safetensors.index.json").exists()
    net, tokenizer = zoo.load("source")
    assert all(type(block) is zoo.TransformerDecoderBlock for block in net.blocks) and not net.training
    assert_same_model(net, theirs, tokenizer.encode(TEXT))

    export(net, tokenizer, "out")
    again = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_same_model(net, again, tokenizer.encode(TEXT))


@pytest.mark.parametrize("scaled", [False, True])
def test_the_older_spelling_of_rotary_settings(scaled):
    theirs = save_random(CONFIGS["llama 3" if scaled else "llama theta"]())
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"} if scaled else None
    edit_config("source", rope_parameters=None, rope_theta=500.0 if scaled else 50.0, rope_scaling=scaling)
    assert_same_model(zoo.load("source")[0], theirs, list(range(40)))


def block_of(**parts):
    return partial(zoo.TransformerDecoderBlock, **parts)


bare_norm = partial(zoo.LayerNorm, gain=False, bias=False)
OURS = {
    "default": {},
    "no biases": {"norm": bare_norm, "block": block_of(norm=bare_norm, attn=zoo.GroupedQueryAttention)},
    "relu2": {"block": block_of(mlp=partial(zoo.MLP, activation="relu2", bias=False)), "tie_head": False},
    "llama": {
        "norm": zoo.RMSNorm,
        "positions": zoo.RotaryPositions,
        "block": block_of(norm=zoo.RMSNorm, mlp=zoo.SwiGLU),
    },
}


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
@pytest.mark.parametrize("options", OURS.values(), ids=OURS)
def test_export_opens_in_transformers(options, kind):
    tokenizer = ByteTokenizer() if kind == "bytes" else LibraryTokenizer.train([TEXT] * 5, 280)
    net = sharpen(zoo.GPT(320, 32, 4, 2, 80, **options))
    net.used_vocab_size = tokenizer.vocab_size
    export(net, tokenizer, "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    ids = theirs(TEXT).input_ids
    assert ids == tokenizer.encode(TEXT) == zoo.load("out")[1].encode(TEXT)
    assert theirs.decode(ids) == TEXT and theirs.eos_token_id == tokenizer.end_of_text
    assert_same_model(net, transformers.AutoModelForCausalLM.from_pretrained("out"), ids)


@pytest.mark.parametrize("preset", ["tiny_gpt.yaml", "tiny_llama.yaml"])
def test_the_presets_export(preset, corpus, zoo_command):
    short = ["--trainer.max_steps=2", "--data.global_batch_size=2", "--trainer.default_root_dir=run"]
    zoo_command("fit", "--config", preset, "--data.path", corpus, *short)
    zoo_command("export", "run", "out")
    assert_same_model(zoo.load("run")[0], transformers.AutoModelForCausalLM.from_pretrained("out"), list(b"the cat"))
    assert "already exists" in zoo_command("export", "run", "out", status=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(zoo.GPT, positions=zoo.ALiBiPositions), "cannot have .*positions = ALiBiPositions"),
        (partial(zoo.GPT, block=block_of(attn=partial(zoo.GroupedQueryAttention, window=4))), "window = 4"),
        (partial(zoo.GPT, block=block_of(attn=partial(zoo.GroupedQueryAttention, qk_norm=True))), "qk_norm = True"),
        (partial(zoo.GPT, block=block_of(attn=partial(zoo.GroupedQueryAttention, n_kv_heads=1))), "n_kv_heads = 1"),
        (partial(zoo.GPT, norm=partial(zoo.LayerNorm, eps=0.1)), "norm.eps"),
        (partial(zoo.GPT, blocks=[block_of(), block_of(mlp=zoo.SwiGLU)]), "differ between layers"),
        (zoo.LoopedGPT, "LoopedGPT"),
    ],
)
def test_what_no_family_can_express_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        export(make(257, 16, 2, 2, 8), ByteTokenizer(), "out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("make_config", "changes", "message"),
    [
        (gpt2, {"model_type": "bert"}, "'bert' is not supported"),
        (gpt2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (gpt2, {"activation_function": "silu"}, "activation_function = 'silu'"),
        (gpt2, {"n_layer": 1}, r"holds the weight h\.1"),
        (gpt2, {"n_layer": 3}, r"lacks the weight h\.2"),
        (llama, {"rope_parameters": {"rope_type": "longrope"}}, "LongRoPE changes earlier positions"),
        (llama, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic scaling changes earlier positions"),
        (llama, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (llama, {"tie_word_embeddings": True}, "head differs"),
        (llama, {"hidden_size": None}, "lacks 'hidden_size'"),
    ],
)
def test_what_we_cannot_build_is_refused_by_name(make_config, changes, message):
    save_random(make_config())
    edit_config("source", **changes)
    with pytest.raises(ValueError, match=message):
        zoo.load("source")


def test_stale_buffers_and_missing_prefixes():
    theirs = save_random(gpt2())
    old = {
        key.removeprefix("transformer."): value.clone() for key, value in load_file("source/model.safetensors").items()
    }
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 64, 64)}, "source/model.safetensors")
    assert_same_model(zoo.load("source")[0], theirs, [1, 2, 3])


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "nor a model on the hub"),
        (errors.LocalEntryNotFoundError, "cannot be reached"),
    ],
)
def test_each_hub_failure_has_its_message(monkeypatch, zoo_command, kind, message):
    def refuse(*args):
        response = SimpleNamespace(headers={}, request=None)
        raise kind("no") if kind is errors.LocalEntryNotFoundError else kind("no", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    error = zoo_command("generate", "some/model", status=1)
    assert message in error and error.count("\n") == 1


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_hub_models_match_transformers(name):
    net, tokenizer = zoo.load(name)
    prompt = "In 1905, the physicist Albert Einstein published  four papers,\nwhich"
    ids = tokenizer.encode(prompt)
    assert ids == transformers.AutoTokenizer.from_pretrained(name)(prompt, add_special_tokens=False).input_ids
    assert_same_model(net, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids, 24)

    export(net, tokenizer, "out")
    assert transformers.AutoTokenizer.from_pretrained("out")(TEXT).input_ids == tokenizer.encode(TEXT)
    torch.testing.assert_close(zoo.load("out")[0].state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.fixture
def llama2_style(tmp_path):
    """A Llama whose tokenizer adds a BOS, puts a space ahead of its input, and falls back on bytes."""
    words = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    tokenizer, normalizers, decoders = tokenizers.Tokenizer(bpe), tokenizers.normalizers, tokenizers.decoders
    tokenizer.add_special_tokens(words[:2])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.LlamaForCausalLM(llama(vocab_size=len(words), initializer_range=0.5)).save_pretrained("llama2")
    tokenizer.save("llama2/tokenizer.json")
    return zoo.load("llama2")


def test_a_start_token_is_used_and_exported_but_never_encoded(llama2_style):
    net, tokenizer = llama2_style
    assert tokenizer.encode("a a") == [4, 4] and LibraryTokenizer.open("llama2").start == ()
    read = []
    net.register_forward_pre_hook(lambda _, args: read.append(args[0].tolist()))
    list(stream(net, tokenizer, "a a", 1))
    export(net, tokenizer, "again")
    assert read == [[[0, 4, 4]]] == [[transformers.AutoTokenizer.from_pretrained("again")("a a").input_ids]]


def test_a_tokenizer_that_adds_a_space_gives_the_same_tokens_in_pieces(llama2_style, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 16)
    Path("a.txt").write_text(text := "a aa é a\n" * 40, encoding="utf-8")
    tokenizer = llama2_style[1]
    assert open_store(Corpus("a.txt", val_share=0), tokenizer).train.tokens.tolist() == tokenizer.encode(text)


def test_streaming_after_a_long_run_of_fallback_bytes(llama2_style, monkeypatch):
    net, tokenizer = llama2_style
    monkeypatch.setattr("zoo.inference.text.new_tokens", lambda *_: enumerate(tokenizer.encode("日本 a")[1:]))
    assert "".join(stream(net, tokenizer, "日本語")) == "日本 a"
