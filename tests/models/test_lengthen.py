"""A context longer than the model's own, in Python and in the commands, and the loss by position."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import zoo
from tests.helpers import sharpen
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import ZooError
from zoo.models.lengthen import lengthened
from zoo.training import TextData
from zoo.training.by_position import LossByPosition
from zoo.training.trainer import make_trainer

small = partial(zoo.GPT, 257, 16, 2, 2)


class Sinusoids(zoo.Positions):
    def __init__(self, d_model, context_length, *, saved: bool = True):
        super().__init__()
        angles = torch.arange(context_length)[:, None] / torch.arange(1, d_model + 1)
        self.register_buffer("table", angles.sin(), persistent=saved)

    def embed(self, x, context):
        return x + self.table[context.positions]


class Ramp(zoo.Positions):
    def __init__(self, d_model, context_length):
        super().__init__()
        self.length, self.direction = context_length, nn.Parameter(torch.randn(d_model))

    def embed(self, x, context):
        return x + context.positions[..., None] / self.length * self.direction


class Sharper(zoo.GPT):
    def forward(self, tokens, targets=None):
        logits = 2 * super().forward(tokens)
        return logits if targets is None else F.cross_entropy(logits.transpose(1, 2), targets)


@pytest.mark.parametrize(
    "positions", [zoo.RotaryPositions, zoo.ALiBiPositions, zoo.NoPositions, Sinusoids, partial(Sinusoids, saved=False)]
)
def test_it_equals_the_same_weights_built_for_that_length(positions):
    zoo.register(Sinusoids)
    net, tokens = sharpen(small(8, positions=positions)), torch.randint(257, (2, 40))
    expected = small(40, positions=positions).eval()
    expected.load_state_dict(dict(net.named_parameters()), strict=False)
    torch.testing.assert_close(lengthened(net, 40)(tokens), expected(tokens), rtol=0, atol=0)
    assert net.context_length == 8


@pytest.mark.parametrize(("positions", "cause"), [(zoo.LearnedPositions, "positions.table"), (Ramp, "would change")])
def test_positions_that_are_tied_to_the_length_are_refused(positions, cause):
    zoo.register(Ramp)
    with pytest.raises(ZooError, match=rf"40 tokens.*\(8\).*{cause}"):
        lengthened(sharpen(small(8, positions=positions)), 40)


@pytest.mark.parametrize(("cls", "seq_len"), [(zoo.GPT, 10), (zoo.GPT, 130), (Sharper, 130)])
def test_the_loss_by_position_equals_that_of_the_plain_logits(corpus, cls, seq_len):
    net, data = sharpen(cls(257, 16, 2, 1, seq_len)), TextData(corpus, global_batch_size=3)
    model = LossByPosition(net, seq_len)
    [figures] = make_trainer({"accelerator": "cpu", "precision": "32-true"}).validate(model, data, verbose=False)

    tokens, targets, _ = data.validation_batch(range(data.n_validation_windows))
    nats = F.cross_entropy(net(tokens).transpose(1, 2), targets, reduction="none").detach()
    bins = zip(nats.split(model.width, 1), (targets >= 0).split(model.width, 1), strict=True)
    assert model.bin_losses == pytest.approx([float(part[real].mean()) for part, real in bins], rel=1e-4)
    assert figures["val_loss"] == pytest.approx(float(nats[targets >= 0].mean()), rel=1e-5)


@pytest.mark.slow
def test_the_commands_read_a_longer_context(fit, zoo_command):
    fit("rotary", "--model.net.positions=RotaryPositions", "--model.muon_lr=0.2")
    plain = zoo_command("validate", "rotary", "--data.seq_len=64")
    assert plain == zoo_command("validate", "rotary", "--data.seq_len=64", "--plot", "plots/loss.png")
    assert plain != zoo_command("validate", "rotary")
    assert Path("plots/loss.png").read_bytes().startswith(b"\x89PNG")

    prompt = "the cat sat on a mat and dogs ran far away. "
    generate = partial(zoo_command, "generate", "rotary", "--prompt", prompt, "--seed=1", "--max_new_tokens=40")
    longer = small(128, positions=zoo.RotaryPositions)
    longer.load_state_dict(zoo.load("rotary")[0].state_dict())
    [ids] = zoo.generate(longer, [list(prompt.encode())], 40, 0.8, seed=1, end_of_text=256)
    assert generate("--context_length=128") == prompt + ByteTokenizer().decode(ids) != generate()

    fit("learned")
    assert "positions.table" in zoo_command("validate", "learned", "--data.seq_len=17", status=1)
    assert "positions.table" in zoo_command("generate", "learned", "--context_length=17", status=1)
    assert "greater than 0" in zoo_command("generate", "learned", "--context_length=0", status=1)
    assert ".png" in zoo_command("validate", "learned", "--plot=loss.txt", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["--model.lora.rank=2"]])
def test_a_model_with_yarn_is_tuned_at_its_extended_length(corpus, zoo_command, how):
    rope = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, "original_max_position_embeddings": 16}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, max_position_embeddings=16, rope_parameters=rope, eos_token_id=256, **sizes)
    LlamaForCausalLM(config).save_pretrained("base")
    ByteTokenizer().as_library().save("base/tokenizer.json")
    tune = ["fit", "--model.pretrained=base", f"--data.path={corpus}", "--data.seq_len=64", *how]
    zoo_command(*tune, "--trainer.max_steps=2", "--trainer.default_root_dir=run")
    assert "step 2 of 3" in zoo_command("fit", "--config=run/config.yaml", "--trainer.max_steps=3")
    assert "step 3 of 4" in zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_steps=4")

    zoo_command("export", "run", "exported")
    exported, tokens = LlamaForCausalLM.from_pretrained("exported"), torch.randint(256, (2, 64))
    assert exported.config.max_position_embeddings == 64 and rope.items() <= exported.config.rope_parameters.items()
    torch.testing.assert_close(zoo.load("run")[0](tokens), exported(tokens).logits, rtol=1e-4, atol=1e-5)
