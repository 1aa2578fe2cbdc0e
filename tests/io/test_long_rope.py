"""LongRoPE. A text's length picks its factors, as in transformers."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import zoo
from tests.io.cases import SIZES
from tests.io.oracle import assert_same_logits, edit_config, open_export, save_random
from zoo.inference.generation import PromptCache
from zoo.io.export import export
from zoo.io.huggingface import family_and_description
from zoo.models.build import skeleton

FACTORS = {"type": "longrope", "short_factor": [1, 1.37, 2.11], "long_factor": [1.53, 4.07, 9.3]}
PHI = SIZES | {"model_type": "phi3", "tie_word_embeddings": True, "partial_rotary_factor": 0.75, "rope_theta": 30.0}
PHI |= {"original_max_position_embeddings": 16, "sliding_window": 128}


def publish(**scaling):
    """In the spelling of Phi-4-mini's config.json."""
    text = json.dumps(PHI | {"rope_scaling": FACTORS | scaling})
    Path("config.json").write_text(text)
    theirs = save_random(transformers.AutoConfig.from_pretrained("."))
    Path("source/config.json").write_text(text)
    return theirs


@pytest.mark.parametrize("scaling", [{}, {"type": "su"}, {"type": "yarn"}, {"factor": 9.0}, {"attention_factor": 0.8}])
@pytest.mark.parametrize("length", [16, 17, 64])
@torch.no_grad()
def test_it_matches_transformers_and_exports_exactly(scaling, length):
    theirs, tokens = publish(**scaling), torch.randint(256, (2, length))
    (net, tokenizer), wanted = zoo.load("source"), theirs(tokens).logits
    assert_same_logits(net(tokens), wanted)
    assert export(net, tokenizer, "out") == "phi3"
    assert_same_logits(open_export()(tokens).logits, wanted)
    written = json.loads(Path("out/config.json").read_text())
    assert written["rope_scaling"] == FACTORS | scaling | {"type": "longrope"}


@torch.no_grad()
def test_each_row_and_document_gets_the_factors_of_its_own_length():
    publish()
    net, tokens = zoo.load("source")[0], torch.randint(256, (2, 30))
    short, long = net(tokens[:1, :10]), net(tokens[:1, 10:])
    assert_same_logits(net(tokens[:1], documents=(torch.arange(30) >= 10).long()[None]), torch.cat([short, long], 1))
    padded = net(tokens, attention_mask=torch.arange(30) < torch.tensor([[10], [30]]))
    assert_same_logits(padded[:1, :10], short)
    assert_same_logits(padded[1:], net(tokens[1:]))


@torch.no_grad()
def test_generation_reads_the_text_again_at_the_switch_and_a_bare_cache_refuses_it():
    theirs, tokens = publish(), torch.randint(256, (1, 24))
    net, prompts = zoo.load("source")[0], [tokens[0, :n].tolist() for n in (11, 14, 20)]
    for prompt, new in zip(prompts, zoo.generate(net, prompts, 8, temperature=0.0), strict=True):
        assert new == [theirs(torch.tensor([prompt + new[:n]])).logits[0, -1].argmax().item() for n in range(8)]
    embedded = zoo.generate(net, [prompts[0][3:]], 8, temperature=0.0, embeddings=net.embedding(tokens[:, :3]))
    assert embedded == zoo.generate(net, prompts[:1], 8, temperature=0.0)
    kept = PromptCache(net)
    for length in (14, 16, 17, 18, 24, 19, 15):
        assert_same_logits(kept.next_logits(tokens[0, :length].tolist()), theirs(tokens[:, :length]).logits[:, -1])

    net(tokens[:, :16], cache=(cache := zoo.KVCache(24)))
    with pytest.raises(ValueError, match="out of date"):
        net(tokens[:, 16:], cache=cache)


def test_a_run_at_a_longer_length_keeps_the_long_factors(corpus, zoo_command):
    theirs, tokens = publish(), torch.randint(256, (1, 32))
    tune = ["fit", "--model.pretrained=source", f"--data.path={corpus}", "--data.seq_len=32", "--model.lora.rank=2"]
    zoo_command(*tune, "--model.lr=1e-9", "--trainer.max_steps=1", "--trainer.default_root_dir=run")
    assert_same_logits(zoo.load("run")[0](tokens), theirs(tokens).logits)


def test_the_factors_are_not_rounded_with_the_model():
    make = partial(zoo.LongRotaryPositions, 8, 16, short_factor=[1.001, 1.002])
    angles = make().bfloat16()._angles(zoo.Context.of(torch.zeros(1, 2)), torch.ones(2))
    assert torch.equal(angles[0, 1], 1 / torch.tensor([1.001, 1.002]))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"short_factor": [1, 2], "long_factor": [1, 3]}, "2 factors for 3 pairs"),
        ({"short_factor": [1, 2]}, "long_factor has 3"),
        ({"long_factor": [1, 0, 2]}, "long_factor must be greater than 0"),
        ({"long_mscale": 1.2}, "long_mscale"),
    ],
)
def test_what_does_not_fit_is_refused(scaling, message):
    publish()
    edit_config("source", rope_scaling=FACTORS | scaling)
    with pytest.raises(ValueError, match=message):
        zoo.load("source")[0](torch.tensor([[1, 2]]))


def test_the_size_of_phi_4_mini():
    config = PHI | {"vocab_size": 200_064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32}
    config |= {"num_attention_heads": 24, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
    config |= {"original_max_position_embeddings": 4096, "sliding_window": 262_144}
    config |= {"rope_scaling": FACTORS | {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}}
    net = skeleton(family_and_description(config)[1])
    with torch.device("meta"):
        theirs = transformers.Phi3ForCausalLM(transformers.Phi3Config.from_dict(config))
    assert sum(weight.numel() for weight in net.parameters()) == theirs.num_parameters()
