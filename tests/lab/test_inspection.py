import csv
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import sharpen
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import printable
from zoo.lab import inspection


def table(folder):
    with Path(folder, "tokens.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_the_command_draws_a_run_and_keeps_text_as_text(fit, zoo_command):
    fit("run", "--model.net.block.mlp=MixtureOfExperts")
    prompt = "=$\\x{$ 猫\n\r\x1b"
    assert "experts.png" in zoo_command("inspect", "run", "--prompt", prompt, "--out=out")
    pictures = ["attention-0.png", "attention-1.png", "experts.png", "predictions.png", "token_loss.png"]
    assert files("out") == [*pictures, "tokens.csv"]
    net, tokenizer = zoo.load("run")
    tokens, rows = torch.tensor(tokenizer.encode(prompt)), table("out")
    losses = F.cross_entropy(net(tokens[None])[0, :-1], tokens[1:], reduction="none")
    assert [float(row["loss"]) for row in rows[1:]] == pytest.approx(losses.tolist(), rel=1e-5)
    assert rows[0]["token"] == "'=" and rows[0]["loss"] == ""

    for flags, message in [
        (["--prompt=", "--out=out"], "empty"),
        (["--prompt", "x" * 17, "--out=out"], "at most 16"),
        (["--prompt=x", "--out=corpus.txt"], "takes a folder"),
        (["--prompt=x"], "--out"),
    ]:
        assert message in zoo_command("inspect", "run", *flags, status=1)
    assert len(files("out")) == 6


def test_a_layers_prediction_is_that_of_the_model_cut_off_there():
    blocks = [partial(zoo.MixerBlock, attn=zoo.Mamba2), zoo.TransformerDecoderBlock]
    net, tokenizer = sharpen(zoo.GPT(128, 16, 2, 2, 64, blocks=blocks, tie_head=False)), ByteTokenizer()
    ids = torch.randint(97, 123, (60,)).tolist()  # too many for labels
    Path("experts.png").touch()  # of another model
    inspection.inspect(net, tokenizer, ids, Path())
    assert files(".") == ["attention-1.png", "predictions.png", "token_loss.png", "tokens.csv"]
    for layer in (1, 0):
        wanted = [printable(tokenizer.decode([token])) for token in net(torch.tensor([ids]))[0].argmax(-1).tolist()]
        assert [row[f"next by layer {layer}"] for row in table(".")] == [f"'{x}" if x in "=+-@" else x for x in wanted]
        del net.blocks[layer]


def test_a_token_is_never_read_as_mathematics():
    class Dollars(ByteTokenizer):
        def decode(self, ids):
            return "$\\nope{$"

    for ids in ([1], [1, 2]):
        inspection.inspect(zoo.GPT(257, 16, 2, 1, 8).eval(), Dollars(), ids, Path("out"))
        assert len(table("out")) == len(ids)
