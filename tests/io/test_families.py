"""One test body over all families. A family's options come from a table in `cases/`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import zoo
from tests.io.cases import all_cases, n_draws, tiny_config
from tests.io.oracle import assert_same_logits, open_export, save_random
from zoo.io.export import export
from zoo.io.families import FAMILIES
from zoo.io.huggingface import family_and_description
from zoo.models.build import skeleton

TEXT = "The capital of <|endoftext|> France,\r\n  café cafe\u0301 1234 🙂 is"
DRAWS = [(name, number) for name, options in all_cases().items() for number in range(n_draws(options))]


def test_every_family_has_cases():
    assert all_cases().keys() == FAMILIES.keys()


@pytest.mark.parametrize(("name", "number"), DRAWS)
@torch.no_grad()
def test_a_family_matches_transformers_in_and_out(name, number):
    torch.manual_seed(number)
    theirs = save_random(tiny_config(name, number), max_shard_size="30KB")
    Path("source/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    net, tokenizer = zoo.load("source")
    tokens = torch.randint(256, (2, 24))  # far past the cases' windows
    wanted = theirs(tokens, use_cache=False).logits
    assert_same_logits(net(tokens), wanted)

    # Through the cache, with the second row cut short and padded on the left.
    padded, real, cache = tokens.clone(), torch.ones_like(tokens).bool(), zoo.KVCache(24)
    padded[1], real[1, :4] = tokens[1].roll(4), False
    chunks = zip(*(part.split([9, 1, 1, 7, 1, 5], 1) for part in (padded, real)), strict=True)
    cached = torch.cat([net(chunk, attention_mask=mask, cache=cache) for chunk, mask in chunks], 1)
    assert_same_logits(cached[0], wanted[0])
    assert_same_logits(cached[1, 4:], wanted[1, :-4])

    assert export(net, tokenizer, "out") == name
    again = open_export()
    assert_same_logits(again(tokens, use_cache=False).logits, wanted)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not (
        theirs.config.tie_word_embeddings and f"{FAMILIES[name].head}.weight" in load_file("out/model.safetensors")
    )
    assert torch.equal(zoo.load("out")[0](tokens), net(tokens))
    if number == 0:
        exported_ids = transformers.AutoTokenizer.from_pretrained("out")(TEXT).input_ids
        assert exported_ids == tokenizer.encode(TEXT, special_tokens=True)  # as the source read its markers
        greedy = again.generate(tokens[:1], max_new_tokens=4, do_sample=False, eos_token_id=None)
        assert zoo.generate(net, tokens[:1].tolist(), 4, temperature=0.0) == greedy[:, 24:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_config_has_as_many_parameters_at_full_size(name):
    config = transformers.AutoConfig.for_model(name)
    config.save_pretrained("source")
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    written = json.loads(Path("source/config.json").read_text())
    description = family_and_description(written)[1]
    assert sum(weight.numel() for weight in skeleton(description).parameters()) == theirs.num_parameters()

    # A file may leave out what is at its default, and then means the same or is refused.
    for key in written.keys() - {"model_type"}:
        try:
            without = family_and_description({other: value for other, value in written.items() if other != key})[1]
        except ValueError as error:
            assert f"lacks '{key}'" in str(error)
        else:
            assert without == description or key in ("head_dim", "num_key_value_heads"), key
