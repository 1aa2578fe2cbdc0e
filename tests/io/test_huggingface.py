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
from tests.io.oracle import edit_config, save_random
from zoo.data import documents
from zoo.data.corpus import Corpus
from zoo.data.store import open_store
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer
from zoo.inference.text import stream
from zoo.io.export import export

TEXT = "The capital of <|endoftext|> France,\r\n  café 🙂 is"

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


@torch.no_grad()
def assert_same_model(net, theirs, ids, n_new=12):
    wanted = theirs(torch.tensor([ids])).logits
    assert (net(torch.tensor([ids])) - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=n_new, do_sample=False, eos_token_id=None)
    assert zoo.generate(net, [ids], n_new, temperature=0.0) == [greedy[0, len(ids) :].tolist()]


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
        (llama, {"rope_parameters": {"rope_type": "longrope"}}, "LongRoPE is read only in the family phi3"),
        (llama, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic scaling changes earlier positions"),
        (llama, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (llama, {"tie_word_embeddings": True}, "head differs"),
        (llama, {"hidden_size": None}, "lacks 'hidden_size'"),
        (llama, {"intermediate_size": 40}, r"gate_proj.weight has the shape \(48, 32\).*\(40, 32\)"),
        (llama, {"num_hidden_layers": "two"}, "wrong type"),
        (llama, {"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        (llama, {"is_causal": False}, "is_causal"),
        (llama, {"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*'gptq'"),
        (llama, {"rope_scaling": {"rope_type": "proportional"}}, "rope_type = 'proportional'"),
        (llama, {"model_type": "phi3", "rope_scaling": {"type": "su"}}, "lacks 'short_factor'"),
        (llama, {"model_type": "phi3", "rope_scaling": {"type": "linear"}}, "rope_type = 'linear'"),
        (llama, {"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        (llama, {"model_type": "olmo3", "layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        (llama, {"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 entries"),
        (llama, {"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (llama, {"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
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
    def refuse(*args, **kwargs):
        response = SimpleNamespace(headers={}, request=None)
        raise kind("no") if kind is errors.LocalEntryNotFoundError else kind("no", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    error = zoo_command("generate", "some/model", status=1)
    assert message in error and error.count("\n") == 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
)
def test_hub_models_match_transformers(name):
    net, tokenizer = zoo.load(name)
    prompt = "In 1905, the physicist Albert Einstein published  four papers,\nwhich"
    ids = tokenizer.encode(prompt)
    assert ids == transformers.AutoTokenizer.from_pretrained(name)(prompt, add_special_tokens=False).input_ids
    assert_same_model(net, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids, 24)

    export(net, tokenizer, "out")
    before, after = (transformers.AutoTokenizer.from_pretrained(each)(TEXT).input_ids for each in (name, "out"))
    assert before == after == tokenizer.encode(TEXT, special_tokens=True)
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
    with net.register_forward_pre_hook(lambda _, args: read.append(args[0].tolist())):
        list(stream(net, tokenizer, "a a", 1))
    export(net, tokenizer, "again")
    assert read == [[[0, 4, 4]]] == [[transformers.AutoTokenizer.from_pretrained("again")("a a").input_ids]]


def test_a_tokenizer_that_adds_a_space_gives_the_same_tokens_in_pieces(llama2_style, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 16)
    Path("a.txt").write_text(text := "a aa é a\n" * 40, encoding="utf-8")
    tokenizer = llama2_style[1]
    assert open_store(Corpus("a.txt", val_share=0), tokenizer).train.tokens.tolist() == [0, *tokenizer.encode(text)]


def test_streaming_after_a_long_run_of_fallback_bytes(llama2_style, monkeypatch):
    net, tokenizer = llama2_style
    ids = tokenizer.encode("日本 a")[1:]
    monkeypatch.setattr("zoo.inference.text.new_tokens", lambda *_, **options: ((0, token) for token in ids))
    assert "".join(stream(net, tokenizer, "日本語")) == "日本 a"
