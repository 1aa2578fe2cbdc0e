"""A value stays as it was typed, and is read once, by the type of its setting."""

from datetime import timedelta
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import torch
import yaml

import zoo
from tests.helpers import assert_identical, saved
from zoo.cli.architecture import describe_net
from zoo.cli.lightning_cli import ZooCLI
from zoo.cli.settings import Settings, split_values
from zoo.training import LanguageModel, TextData, fit
from zoo.values import dump_yaml

WORDS = ["3e-4", "1e999", "010", "08", "no", "on", "1_000", "0x10", "1:30", "2024-01-01", "1.10", "-corpus.txt", "="]
NEED_QUOTES = ["#1 notes.txt", "~", "{a}", "{a: 1}", "[a]", "*.txt", "a: b", "'a'", " a ", "-", "a #b", "Null"]


class Labelled(zoo.Norm):
    def __init__(
        self,
        d_model: int,
        *,
        label: str | None = None,
        labels: list[str] | None = None,
        mode: Literal["on", "off"] = "off",
        either: int | str = 0,
        anything: Any = None,
        untyped="",
    ): ...


def printed(zoo_command, *flags):
    """The config, after a check that it repeats itself."""
    text = zoo_command("fit", *flags, "--print_config")
    Path("printed.yaml").write_text(text)
    assert zoo_command("fit", "--config=printed.yaml", "--print_config") == text
    return yaml.safe_load(text)


@pytest.mark.slow
@pytest.mark.parametrize("text", WORDS + NEED_QUOTES)
def test_text_stays_text(text):
    zoo.register(Labelled)
    keys = ["data.path", "trainer.default_root_dir", "model.net.norm.label", "model.net.norm.untyped"]
    spelt = text if text in WORDS else f'"{text}"'
    Path("typed.yaml").write_text("".join(f"{key}: {spelt}\n" for key in keys))
    for flags in ([word for key in keys for word in (f"--{key}", text)], ["--config=typed.yaml"]):
        settings = Settings(["--model.net.norm=Labelled", *flags])
        config, net = ZooCLI(settings), describe_net(settings)
        Path("again.yaml").write_text(dump_yaml(config.dump([])))
        assert describe_net(Settings(["--config=again.yaml"])) == net
        again = yaml.safe_load(Path("again.yaml").read_text())
        norm = again["model"]["net"]["init_args"]["norm"]["init_args"]
        assert {again["data"]["path"], again["trainer"]["default_root_dir"], norm["label"], norm["untyped"]} == {text}


@pytest.mark.parametrize(("text", "count"), [("010", 10), ("08", 8), ("1_000", 1000), ("0x10", 16), ("2.5e1", 25)])
def test_counts(text, count):
    Path("typed.yaml").write_text(f"trainer: {{max_steps: {text}}}")
    config = ZooCLI(Settings(["--config=typed.yaml", f"--data.seq_len={text}"])).config
    assert repr((config.trainer.max_steps, config.data.seq_len)) == repr((count, count))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--save_every_minutes=1:30", "save_every_minutes must be a finite number, not '1:30'"),
        ("--trainer.max_steps=yes", "trainer.max_steps must be int"),
        ("--model.frozen=[*.bias]", "starts with * needs quotes"),
        ("--model.lr.a=1", "model.lr must be"),
    ],
)
def test_what_is_unclear_is_refused(zoo_command, flag, words):
    assert words in zoo_command("fit", flag, "--print_config", status=1)


def test_the_options_of_a_users_part(zoo_command):
    zoo.register(Labelled)
    Path("typed.yaml").write_text("model.net.norm: {class_path: Labelled, labels: [no, 010], mode: on, label: 'null'}")
    flags = ["--model.net.norm.either=1.0", "--model.net.norm.anything=[3e-4, '3e-4', no]"]
    norm = printed(zoo_command, "--config=typed.yaml", *flags)["model"]["net"]["init_args"]["norm"]["init_args"]
    wanted = {"labels": ["no", "010"], "mode": "on", "label": "null", "either": "1.0"}
    assert norm == wanted | {"anything": [0.0003, "3e-4", False], "untyped": ""}


def test_lists_and_mappings(zoo_command):
    Path("typed.yaml").write_text("model: {lr_scales: {blocks.0.*: 5e-1, '*.bias': 2, on: 3}, frozen: [1.10]}")
    flags = ["--model.lr_scales.blocks.1.*=4", "--model.frozen+=*.weight", "--model.betas=[8e-1, .9]"]
    model = printed(zoo_command, "--config=typed.yaml", *flags)["model"]
    assert model["lr_scales"] == {"blocks.0.*": 0.5, "*.bias": 2.0, "on": 3.0, "blocks.1.*": 4.0}
    assert (model["frozen"], model["betas"]) == (["1.10", "*.weight"], [0.8, 0.9])


def test_the_options_of_lightnings_classes(zoo_command):
    Path("logger.yaml").write_text("class_path: CSVLogger\ninit_args: {save_dir: 3e-4, prefix: no}")
    flags = ["--trainer.logger=logger.yaml", "--trainer.logger.name=#1 try", "--trainer.callbacks+=ModelCheckpoint"]
    flags += ["--trainer.callbacks.filename={step}", "--trainer.callbacks.every_n_train_steps=1e3"]
    trainer = printed(zoo_command, *flags, "--trainer.callbacks.save_weights_only=yes")["trainer"]
    assert trainer["logger"]["init_args"].items() >= {"save_dir": "3e-4", "prefix": "no", "name": "#1 try"}.items()
    wanted = {"filename": "{step}", "every_n_train_steps": 1000, "save_weights_only": True}
    assert trainer["callbacks"][0]["init_args"].items() >= wanted.items()


@pytest.mark.slow
def test_a_run_among_files_with_awkward_names(fit, zoo_command, corpus):
    corpus.rename("#1 notes.txt")
    for name in ("null", "cpu", "auto", "true"):
        Path(name).write_text("a: b")
    fit("3e-4", "--data.path", "#1 notes.txt", "--trainer.max_steps=01")
    assert Path(saved("3e-4")["run"]["config"]["data"]["path"]).name == "#1 notes.txt"
    assert "already finished" in zoo_command("fit", "--config=3e-4/config.yaml")
    assert "#1 notes.txt" in zoo_command("validate", "3e-4", "--data.path=#1 notes.txt")


def test_varied_values():
    listed = "#1 a.txt, *.md,010,{b: '},', c: [1, 2]},'d,e',it's,Bob's"
    assert split_values(listed) == ["#1 a.txt", "*.md", "010", "{b: '},', c: [1, 2]}", "d,e", "it's", "Bob's"]


@pytest.mark.slow
def test_python_takes_any_ordinary_type(corpus):
    def train(folder, count, number, items, path):
        attention = partial(zoo.GroupedQueryAttention, n_kv_heads=count(1), window=count(4))
        torch.manual_seed(0)
        net = zoo.GPT(
            *map(count, (257, 16, 2, 2, 16)), blocks=items([partial(zoo.TransformerDecoderBlock, attn=attention)])
        )
        model = LanguageModel(
            net,
            lr=number(0.25),
            warmup_steps=count(1),
            betas=items([0.5, 0.75]),
            frozen=items(["norm.*"]),
            lr_scales={"blocks.0.*": number(0.5)},
        )
        data = TextData(path(corpus), val_share=number(0.125), seq_len=count(8), global_batch_size=count(4))
        options = {"max_steps": count(2), "log_every_n_steps": count(1), "seed": count(3), "devices": count(1)}
        options |= {"save_every_steps": count(1), "limit_train_batches": count(8), "max_time": timedelta(hours=1)}
        fit(model, data, default_root_dir=path(folder), precision="32-true", **options)
        config = saved(folder)["run"]["config"]
        return repr([config["seed_everything"], config["model"], config["data"]]), config["trainer"]

    wanted = train("plain", int, float, list, str)
    assert train("numpy", np.int64, np.float32, np.array, Path) == wanted
    assert train("floats", float, Fraction, tuple, Path) == wanted
    assert_identical("plain", "numpy")
    assert_identical("plain", "floats")
