import os
import resource
import sys
from pathlib import Path

import lightning
import pytest
import torch

import zoo
from tests.helpers import saved
from zoo.data.tokenizers import ByteTokenizer
from zoo.io import checkpoint
from zoo.training import LanguageModel, TextData


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("pwned",)


@pytest.fixture
def good():
    net = zoo.GPT(257, 16, 2, 1, 8)
    header = checkpoint.header(net, ByteTokenizer())
    return header | {"state_dict": {f"net.{key}": value for key, value in net.state_dict().items()}}


def test_a_model_built_in_python_saves_through_a_plain_trainer(corpus):
    net, data = zoo.GPT(257, 16, 2, 1, 8), TextData(corpus)
    for name in ("first", "again"):  # the second time, the model comes from a checkpoint
        trainer = lightning.Trainer(max_steps=2, logger=False, accelerator="cpu")
        trainer.fit(LanguageModel(net), data)
        trainer.save_checkpoint(f"checkpoints/{name}.ckpt")
        assert saved(".", name)["zoo_format"] == checkpoint.FORMAT
        loaded, tokenizer = zoo.load(f"checkpoints/{name}.ckpt")
        torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)
        net = loaded
    assert net.head.weight is net.embedding.weight and tokenizer.encode("é") == [195, 169]


def test_loading_leaves_the_generator_alone(good):
    checkpoint.write(good, Path("a.ckpt"))
    state = torch.get_rng_state()
    zoo.load("a.ckpt")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda good: good | {"zoo_format": 99}, "format version 99.*Upgrade"),
        (lambda good: {"state_dict": good["state_dict"]}, "not a zoo checkpoint"),
        (lambda good: torch.zeros(3), "not a zoo checkpoint"),
        (lambda good: good | {"extra": RunsCode()}, "could run code"),
        (lambda good: good | {"net": {"class_path": "this.Zen", "init_args": {}}}, r"(?s)this\.Zen.*--plugin"),
        (lambda good: good | {"state_dict": {}}, "do not fit"),
    ],
)
def test_refusals(good, change, message):
    torch.save(change(good), "a.ckpt")
    with pytest.raises(ValueError, match=message):
        zoo.load("a.ckpt")
    assert not Path("pwned").exists() and "this" not in sys.modules


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:9000], lambda b: b[:9000] + b"\xff" * 4 + b[9004:]])
def test_damage_is_noticed(good, damage):
    checkpoint.write(good, path := Path("a.ckpt"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        zoo.load(path)


def test_a_failed_save_is_reported_and_leaves_the_old_file_whole(good):
    checkpoint.write(good, path := Path("run/last.ckpt"))
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5000, limits[1]))  # the disk fills up during the save
    try:
        with pytest.raises(ValueError, match=r"Could not write run/last\.ckpt: File too large"):
            checkpoint.write(good | {"more": torch.zeros(99_999)}, path, Path("run/previous.ckpt"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="not plain data"):
        checkpoint.write(good | {"callbacks": RunsCode()}, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_save_is_synced_before_it_is_renamed(good, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    checkpoint.write(good, Path("a.ckpt"))
    assert events == ["sync", "rename", "sync"]
