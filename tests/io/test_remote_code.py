"""`zoo export --remote_code`, against transformers."""

import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

import zoo
from tests.helpers import sharpen
from zoo import registry
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import ZooError
from zoo.io.export import export
from zoo.plugins import load_plugins

PLUGIN = """\
import torch
import zoo
from my_helpers.maths import bend
from my_helpers.secrets import TOKEN

@zoo.register
class Bent(zoo.Decoder):
    def __init__(self, vocab_size: int, context_length: int = 32, *, shifts: tuple[int, ...] = (1, 2)) -> None:
        super().__init__()
        self.context_length, self.table = context_length, torch.nn.Embedding(vocab_size, vocab_size)
        self.register_buffer("unsaved", torch.tensor(shifts + (3,)), persistent=False)

    def forward(self, tokens, targets=None):
        return bend(self.table(tokens).cumsum(1)) * self.unsaved.sum()
"""
GAINED = """\
from pathlib import Path
import zoo
{}
class Gained(zoo.GPT):
    def forward(self, tokens):
        return GAIN * super().forward(tokens)
"""
TOKENS = torch.randint(256, (2, 5), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    yield
    forget("transformers_modules", "my_helpers")


def forget(*packages):
    for name in [name for name in sys.modules if name.startswith(packages)]:
        del sys.modules[name]


def hybrid():
    blocks = [partial(zoo.TransformerDecoderBlock, attn=attn) for attn in ("GatedDeltaNet", "GroupedQueryAttention")]
    return sharpen(zoo.LoopedGPT(257, 16, 2, 2, 32, blocks=blocks, positions="RotaryPositions"))


def opened(**options):
    return AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True, **options)


def assert_same(model, net, new_tokens):
    logits = model(TOKENS, attention_mask=MASK).logits
    greedy = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=new_tokens, eos_token_id=None)
    for row, start in enumerate((0, 2)):
        torch.testing.assert_close(logits[row, start:], net(TOKENS[row, None, start:])[0], atol=1e-4, rtol=1e-4)
        assert greedy[row, 5:].tolist() == net(greedy[row, None, start:-1])[0, -new_tokens:].argmax(-1).tolist()


@torch.no_grad()
def test_a_hybrid_gives_the_same_logits_and_generates_with_a_cache():
    net = hybrid()
    with pytest.raises(ZooError, match="--remote_code"):
        export(net, ByteTokenizer(), "out")
    assert export(net, ByteTokenizer(), "out", remote_code=True) == "zoo"
    assert AutoTokenizer.from_pretrained("out", trust_remote_code=True)("é").input_ids == [195, 169]
    assert torch.equal(zoo.load("out")[0](TOKENS), net(TOKENS))
    model, lengths = opened(), []
    assert model.net.head.weight is model.net.embedding.weight
    torch.testing.assert_close(model(TOKENS, labels=TOKENS).loss, net(TOKENS[:, :-1], TOKENS[:, 1:]))
    model.net.register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    assert_same(model, net, new_tokens=18)
    assert lengths == [5, 5, *[1] * 15, 21, 1]  # the cache grew once

    beyond = model.generate(TOKENS[:1], max_new_tokens=31, eos_token_id=None)  # the context is 32
    assert beyond[:, 5:].tolist() == zoo.generate(net, TOKENS[:1].tolist(), 31, temperature=0.0)

    beams = partial(model.generate, TOKENS, attention_mask=MASK, max_new_tokens=6, num_beams=3, num_return_sequences=3)
    assert torch.equal(beams(), beams(use_cache=False))
    assert opened(dtype=torch.bfloat16)(TOKENS).logits.dtype is torch.bfloat16


@pytest.mark.slow
@torch.no_grad()
def test_a_users_parts_travel_with_the_folder_and_zoo_never_runs_them(zoo_command):
    Path("mine/my_helpers").mkdir(parents=True)
    Path("mine/my_helpers/__init__.py").touch()
    Path("mine/my_helpers/maths.py").write_text("def bend(x):\n    return x.sin()\n")
    Path("mine/my_helpers/secrets.py").write_text("TOKEN = 'hunter2'\n")
    Path("mine/my_parts.py").write_text(PLUGIN)
    load_plugins(["mine/my_parts.py"])
    net = sharpen(registry.find("Bent")(257))
    export(net, ByteTokenizer(), "first", remote_code=True)
    printed = zoo_command("export", "first", "out", "--remote_code")
    files = [Path("out/plugins", name) for name in ("my_helpers/__init__.py", "my_helpers/maths.py", "my_parts.py")]
    assert sorted(Path("out/plugins").rglob("*.*")) == files
    assert "trust_remote_code=True" in printed and printed.split()[-3:] == list(map(str, files))
    with warnings.catch_warnings(action="error", category=UserWarning):
        opened()
    Path("mine/my_helpers/maths.py").write_text("def bend(x):\n    return x.cos()\n")
    with pytest.warns(UserWarning, match="maths.py, which is not the exported code"):
        opened()

    Path("mine").rename("gone")
    del registry.PARTS["Bent"]
    forget("my_parts", "my_helpers")
    sys.path_importer_cache.clear()
    error = zoo_command("generate", "out", status=1)
    assert "Bent" in error and "--plugin" in error and "my_parts" not in sys.modules
    assert_same(opened(), net, new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["gives other logits", "fails: FileNotFoundError"])
def test_code_that_would_not_give_the_same_model_elsewhere_is_refused(fault):
    gain = "GAIN = 1.0" if "logits" in fault else "GAIN = float(Path(__file__).with_name('gain.txt').read_text())"
    Path("gain.txt").write_text("2.0")
    Path("my_gain.py").write_text(GAINED.format(gain) + "zoo.register(Gained)")
    load_plugins(["my_gain.py"])
    sys.modules["my_gain"].GAIN = 2.0
    with pytest.raises(ZooError, match=fault):
        export(registry.find("Gained")(257, 16, 2, 1, 8), ByteTokenizer(), "out", remote_code=True)
    assert not list(Path().glob("*out*"))


@pytest.mark.slow
def test_a_part_that_is_registered_under_another_name_opens():
    Path("my_gain.py").write_text(GAINED.format("GAIN = 2.0") + "zoo.register(Gained, 'Doubled')")
    load_plugins(["my_gain.py"])
    net = registry.find("Doubled")(257, 16, 2, 1, 8).eval()
    export(net, ByteTokenizer(), "out", dtype="float64", remote_code=True)
    del registry.PARTS["Doubled"], sys.modules["my_gain"]
    Path("my_gain.py").unlink()
    sys.path_importer_cache.clear()
    torch.testing.assert_close(opened().net(TOKENS).float(), net(TOKENS))


def test_a_family_comes_first_and_what_cannot_open_is_refused():
    assert export(zoo.GPT(257, 16, 2, 1, 8), ByteTokenizer(), "plain", remote_code=True) == "gpt2"

    @zoo.register
    class Local(zoo.LoopedGPT): ...

    changed = hybrid()
    changed.norm = torch.nn.Identity()
    for net, message in ((Local(257, 16, 2, 1, 8), "top level of a file"), (changed, "changed after it was built")):
        with pytest.raises(ZooError, match=message):
            export(net, ByteTokenizer(), "out", remote_code=True)
    assert not Path("out").exists()


@torch.no_grad()
def test_generation_reads_the_text_again_where_long_rope_switches():
    factors = {"short_factor": [1.0, 1.3, 1.6, 2.0], "long_factor": [2.0, 4.0, 7.0, 9.0]}
    positions = partial(zoo.LongRotaryPositions, original_context_length=8, **factors)
    net = sharpen(zoo.LoopedGPT(257, 16, 2, 2, 32, positions=positions)).eval()
    export(net, ByteTokenizer(), "out", remote_code=True)
    options = {"max_new_tokens": 8, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = opened().generate(TOKENS, attention_mask=MASK, **options)
    for row, start in enumerate((0, 2)):  # the rows switch at different steps
        for step, logits in enumerate(output.logits):
            wanted = net(output.sequences[row, None, start : 5 + step])[0, -1]
            torch.testing.assert_close(logits[row], wanted, atol=1e-4, rtol=1e-4)
