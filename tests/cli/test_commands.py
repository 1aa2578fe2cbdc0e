import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import zoo
from tests.checks.test_checks import IgnoresTheCache
from tests.helpers import ZOO, finish, saved, start
from zoo import registry
from zoo.cli import COMMANDS
from zoo.cli.yaml_files import presets

PLUGIN = """\
from __future__ import annotations
from torch import nn
import zoo

@zoo.register
class MyMLP(zoo.FeedForward):
    '''One layer, scaled.'''

    def __init__(self, d_model: int, d_ff: int, *, my_option: float = 1.0, peek: bool = False) -> None:
        super().__init__()
        self.layer, self.scale, self.peek = nn.Linear(d_model, d_model), my_option, peek

    def forward(self, x):
        return self.scale * self.layer(x.roll(-1, 1) if self.peek else x)

@zoo.register
class Bigram(zoo.Decoder):
    def __init__(self, vocab_size: int, context_length: int = 8) -> None:
        super().__init__()
        self.context_length, self.table = context_length, nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens, targets=None):
        logits = self.table(tokens)
        return logits if targets is None else nn.functional.cross_entropy(logits.mT, targets)
"""
MINE = ["--plugin=my_parts.py", "--model.net.block.mlp=MyMLP"]


@pytest.fixture
def plugin():
    Path("my_parts.py").write_text(PLUGIN)


def net_of(zoo_command, *flags):
    return registry.flatten(yaml.safe_load(zoo_command("fit", *flags, "--print_config"))["model"]["net"]["init_args"])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_an_example(zoo_command, command):
    text = zoo_command(command, "--help")
    assert f"example: zoo {command}" in text and "--plugin" in text and len(text.splitlines()) < 50
    assert command in zoo_command("--help")


def test_light_commands_load_no_lightning(fit):
    fit("run", "--trainer.max_steps=1")
    commands = [["--help"], ["list"], ["generate", "run", "--max_new_tokens=2"]]
    code = f"import sys, zoo.cli; assert not any(map(zoo.cli.main, {commands})); print(*sys.modules)"
    modules = set(finish(start(sys.executable, "-I", "-c", code)).split())  # -I leaves transformers in sight
    assert not modules & {"lightning", "jsonargparse", "torchmetrics", "transformers", "matplotlib", "torch._dynamo"}


@pytest.mark.slow
def test_a_real_process_prints_nothing_but_the_run(corpus):
    done = subprocess.run([*ZOO, "fit", "--config=tiny.yaml"], capture_output=True, text=True, check=True)
    assert done.stderr == "" and done.stdout.startswith("GPT, ")


@pytest.mark.slow
def test_generate_prints_only_text(fit, zoo_command):
    fit("run", "--model.lr=0.03")
    net, tokenizer = zoo.load("run")
    for prompt in ("", "the café", "far " * 9):
        [ids] = zoo.generate(net, [tokenizer.encode(prompt)], 30, temperature=0.0, end_of_text=256)
        flags = [f"--prompt={prompt}", "--max_new_tokens=30", "--temperature=0", "--device=cpu"]
        assert zoo_command("generate", "run", *flags) == prompt + tokenizer.decode(ids)
    seeded = [zoo_command("generate", "run", f"--seed={seed}", "--dtype=bfloat16", "--top_k=9") for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert (
        zoo_command("generate", "run", "--seed=1", "--dtype=bfloat16", "--top_k=9", "--stop=a")
        == seeded[0].split("a")[0]
    )


def test_list_shows_everything(zoo_command, plugin):
    text = zoo_command("list", "--plugin=my_parts")
    assert all(name in text for name in [*registry.names(), *presets(), "One layer, scaled.", "my_option=1.0"])


@pytest.mark.parametrize("preset", presets())
def test_every_preset_parses(zoo_command, preset):
    assert yaml.safe_load(zoo_command("fit", "--config", preset, "--print_config"))["trainer"]["max_steps"] > 0


RECURRENT = [name for name, path in presets().items() if re.search("Mamba2|Delta|GatedShortConv", path.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(presets().keys() - {"chat.yaml", "finetune.yaml", "gpt2_124m.yaml"}))
def test_the_small_presets_pass_every_check(zoo_command, preset):
    verdicts = [line.split()[:2] for line in zoo_command("check", "--config", preset).splitlines()]
    others = {name: verdict for verdict, name in verdicts if verdict != "ok"}
    looking_ahead = ["prefix", "encoder"] if preset in RECURRENT else []
    assert len(verdicts) == 21 and others == dict.fromkeys(["positions", "memory", "init", *looking_ahead], "skipped")


def test_later_settings_override_earlier_ones_and_keep_their_siblings(zoo_command):
    Path("more.yaml").write_text("model: {net: {init_args: {block: {init_args: {attn: {init_args: {window: 8}}}}}}}")
    flags = ["--model.net.d_model=8", "--config=tiny_llama.yaml", "--config=more.yaml", "--model.net=zoo.LoopedGPT"]
    net = net_of(zoo_command, *flags, "--model.net.init_args.n_loops=3", "--model.net.block.attn.qk_norm", "true")
    wanted = {"d_model": 128, "n_loops": 3, "block.attn.n_kv_heads": 2, "block.attn.window": 8}
    assert net.items() >= (wanted | {"block.attn.qk_norm": True, "block.mlp": "SwiGLU"}).items()


def test_a_new_part_starts_from_its_own_defaults(zoo_command):
    Path("full.yaml").write_text(zoo_command("fit", "--config=tiny_gpt.yaml", "--print_config"))
    net = net_of(zoo_command, "--config=full.yaml", "--model.net.block.mlp=SwiGLU", "--model.net.block.norm=RMSNorm")
    assert (net["block.mlp.bias"], net["block.norm.bias"]) == (False, False)


def test_different_blocks_from_yaml(fit):
    Path("layers.yaml").write_text("model.net.blocks: [{attn: {class_path: GroupedQueryAttention, window: 4}}, {}]")
    fit("run", "--config=layers.yaml")
    assert [getattr(block.attn, "window", None) for block in zoo.load("run")[0].blocks] == [4, None]


def test_a_plugins_options_are_shown_and_type_checked(zoo_command, plugin):
    assert "my_option=1.0" in zoo_command("fit", *MINE, "--help")
    assert "my_option=1.0" in zoo_command("fit", MINE[0], "--model.net.block.mlp.help", "MyMLP")
    assert net_of(zoo_command, *MINE, "--model.net.block.mlp.my_option=2")["block.mlp.my_option"] == 2.0
    assert "my_option must be" in zoo_command("fit", *MINE, "--model.net.block.mlp.my_option=big", status=1)


@pytest.mark.slow
def test_a_plugin_is_checked_trained_and_needed_again(fit, zoo_command, plugin):
    assert zoo_command("check", "MyMLP", MINE[0]).count("ok ") == 19
    assert "failed" in zoo_command("check", MINE[0], "MyMLP", "--model.net.block.mlp.peek=true", status=1)
    assert "changed when position 7 did" in fit("run", *MINE, "--model.net.block.mlp.peek=true", status=1)
    assert not Path("run").exists()
    assert "zoo generate run --plugin my_parts.py" in fit("run", *MINE)
    assert "my_parts" not in str(saved("run")["net"])

    del registry.PARTS["MyMLP"], registry.PARTS["Bigram"], sys.modules["my_parts"]
    error = zoo_command("generate", "run", status=1)
    assert "MyMLP" in error and "--plugin" in error and "my_parts" not in sys.modules
    assert zoo_command("generate", "run", MINE[0], "--prompt=a").startswith("a")


def test_a_decoder_of_ones_own_needs_only_logits_and_a_loss(fit, zoo_command, plugin):
    fit("run", MINE[0], "--model.net=Bigram")
    assert zoo_command("generate", "run", "--prompt=a").startswith("a")
    skipped = [line.split()[1] for line in zoo_command("check", "Bigram").splitlines() if line.startswith("skipped")]
    assert skipped == [
        "padding",
        "documents",
        "cache",
        "positions",
        "prefix",
        "encoder",
        "memory",
        "init",
        "width",
        "checkpointing",
    ]


def test_an_installed_package_plugs_in_through_its_entry_point(zoo_command, plugin, monkeypatch, tmp_path):
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("mine-1.dist-info/entry_points.txt").write_text("[zoo.plugins]\nmine = my_parts\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "MyMLP" in zoo_command("list")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import zoo\n\n1 / 0\n", "broken.py, line 3: ZeroDivisionError"),
        ("\ndef f(:\n", "broken.py, line 2: SyntaxError"),
        ("import zoo\n@zoo.register\nclass MLP(zoo.FeedForward): ...\n", "line 2: The name MLP is already registered"),
    ],
)
def test_a_broken_plugin_shows_its_line(zoo_command, code, message):
    Path("broken.py").write_text(code)
    assert message in zoo_command("list", "--plugin=broken.py", status=1)


def test_shell_completion(zoo_command):
    Path("zoo.bash").write_text(zoo_command("--print_completion", "bash"))
    script = 'source zoo.bash; COMP_WORDS=(zoo fit --trainer.max_st); COMP_CWORD=2; _shtab_zoo; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == "--trainer.max_steps"


@pytest.mark.slow
def test_an_edited_part_is_another_experiment(fit, plugin):
    def edit(old, new):
        Path("my_parts.py").write_text(PLUGIN.replace(old, new))
        del sys.modules["my_parts"], registry.PARTS["MyMLP"], registry.PARTS["Bigram"]

    fit("run", *MINE)
    edit("        return self.scale", "        # a comment\n        return self.scale")
    assert "already finished" in fit("run", *MINE)
    edit("self.scale * self.layer", "self.scale + 1.0 * self.layer")
    assert "MyMLP (its code)" in fit("run", *MINE, status=1)


@pytest.mark.slow
def test_a_part_that_ignores_the_cache_trains_with_a_warning(fit):
    zoo.register(IgnoresTheCache)
    assert "generated text will be wrong" in fit("run", "--model.net.block.attn=IgnoresTheCache")


def test_blocks_override_an_earlier_block(zoo_command):
    net = net_of(zoo_command, "--config=tiny_llama.yaml", "--model.net.blocks=[{mlp: SwiGLU}]")
    assert (net["block.mlp"], net["blocks.0.mlp"]) == ("MLP", "SwiGLU")
