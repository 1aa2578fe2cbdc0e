"""What each released format stored still opens whole. The files under tests/stored are never made again."""

import json
import shutil
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from transformers import AutoModelForCausalLM

import zoo
from tests.helpers import ROOT, metrics, saved
from tests.io.test_remote_code import module_cache  # noqa: F401 (a fixture)
from zoo.data.store_files import TABLES, read_store, read_tables
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.training import TextData

VERSIONS = [str(version) for version in range(1, checkpoint.FORMAT + 1)]  # the second has experts and an objective
RUNS = [*VERSIONS, "2-lora", "2-chat", "2-optimizer", "3-sharded"]  # each was stopped at step 3 of 6
# The absolute paths in these begin with /moved, which does not exist.
RUNS += ["3-fork", "3-lora-tokens", "3-dpo", "3-dpo-with-base", "3-distillation"]
RESUME = ["fit", "--config=run/config.yaml", "--trainer.devices=1", "--trainer.strategy=auto"]
MOVED = {  # what a run needs from outside its folder, and knows by an absolute path
    "3-fork": ["--data.path=corpus.txt"],
    "3-dpo": ["--model.pretrained=base"],
    "3-distillation": ["--model.objective.teacher=teacher"],
}


def unpack(sample):
    """Copy a sample here, and return what the release that wrote it made of it."""
    shutil.copytree(ROOT / "tests/stored" / sample, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def assert_logits(net, expected):
    assert net(torch.tensor([expected["ids"]]))[0, -1, :4].tolist() == pytest.approx(expected["logits"], abs=1e-5)


def assert_resumes(output, expected):
    assert "Resuming at step 3 of 6" in output
    assert [row["step"] for row in metrics("run")] == [1, 2, 3, 4, 5, 6]
    tolerance = expected.get("tolerance", 5e-3)  # the default is for Muon, which may compute in bf16
    assert metrics("run")[-1]["val_loss"] == pytest.approx(expected["final_val_loss"], abs=tolerance)


@pytest.mark.parametrize("sample", RUNS)
def test_the_checkpoint_gives_the_same_logits(sample):
    expected = unpack(sample)
    net, tokenizer = zoo.load("run/checkpoints/last.ckpt")
    assert tokenizer.encode("the cat") == expected["ids"]
    assert_logits(net, expected)


@pytest.mark.parametrize("sample", RUNS)
def test_the_run_resumes_to_the_same_loss(sample, zoo_command):
    expected = unpack(sample)
    assert_resumes(zoo_command(*RESUME, *MOVED.get(sample, [])), expected)


def test_a_fork_knows_its_parent(zoo_command):
    unpack("3-fork")
    assert "/moved/parent at step 2" in zoo_command("runs", "run")


def test_a_users_module_opens_and_resumes_from_the_code_in_its_folder(zoo_command):
    expected = unpack("3-own-module")
    shutil.copy("run/checkpoints/last.ckpt", "stored.ckpt")
    assert_resumes(zoo_command(*RESUME, "--plugin=run/code/denoising.py"), expected)
    model = sys.modules["denoising"].Denoiser.load_from_checkpoint("stored.ckpt", map_location="cpu")
    del sys.modules["denoising"]
    assert model.block(torch.eye(4)[None])[0, -1].tolist() == pytest.approx(expected["outputs"], abs=1e-5)


@pytest.mark.parametrize(("sample", "source"), [("3-lora-tokens", "run"), ("3-adapter", "adapter")])
def test_adapters_keep_their_added_token(sample, source):
    expected = unpack(sample)
    net, tokenizer = zoo.load(source)
    assert_logits(net, expected)
    assert tokenizer.decode([257]) == "<mat>"
    logits = net(torch.tensor([[*expected["ids"], 257]]))[0, -1, 257:]
    assert logits.tolist() == pytest.approx(expected["added_logits"], abs=1e-5)


class RestoredState(Callback):
    """Writes down the optimizer's state, by parameter name, as training starts."""

    observes_only = True

    def on_train_start(self, trainer, model):
        [optimizer] = trainer.optimizers
        pairs = [zip(group["param_names"], group["params"], strict=True) for group in optimizer.param_groups]
        torch.save({name: optimizer.state[param] for pair in pairs for name, param in pair}, "restored.pt")
        raise ZooError("That is all.")


@pytest.mark.parametrize("sample", RUNS)
def test_the_optimizer_gets_all_of_its_state(sample, zoo_command):
    unpack(sample)
    [stored] = saved("run")["optimizer_states"]
    stored.pop("(the rest)", None)
    if groups := stored.get("param_groups"):
        pairs = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
        stored = {name: stored["state"][index] for name, index in pairs}
    zoo_command(*RESUME, *MOVED.get(sample, []), f"--trainer.callbacks={__name__}.RestoredState", status=1)
    assert all(stored.values())
    torch.testing.assert_close(torch.load("restored.pt"), stored, rtol=0, atol=0)


@pytest.mark.parametrize("sample", VERSIONS)
def test_the_token_store_holds_the_text(sample):
    unpack(sample)
    store = read_store(Path("store"))
    assert store.tokenizer.decode([*store.train.tokens, *store.val.tokens]) == Path("corpus.txt").read_text()


def test_the_store_of_conversations_holds_the_answers():
    unpack("2-chat")
    _, tokenizer = zoo.load("run")
    store = TextData("chats.jsonl", tokenizer=tokenizer).store
    tokens = np.concatenate([store.train.tokens, store.val.tokens])
    is_answer = np.concatenate([store.train.is_trained, store.val.is_trained])
    with np.load("store.npz") as stored:
        assert np.array_equal(tokens, stored["tokens"]) and np.array_equal(is_answer, stored["is_answer"])
    answers = [json.loads(line)["messages"][1]["content"] for line in Path("chats.jsonl").read_text().splitlines()]
    assert tokenizer.decode(tokens[is_answer].tolist()).split("<|endoftext|>") == [*answers, ""]


@pytest.mark.parametrize("sample", ["3-lora-tokens", "3-dpo"])
def test_a_store_of_samples_marks_the_answers(sample):
    unpack(sample)
    store = read_store(Path("store"), tables=read_tables(Path("store", TABLES)))
    trained = np.concatenate([split.tokens[split.is_trained] for split in (store.train, store.val)])
    rows = [json.loads(line) for line in next(Path().glob("*.jsonl")).read_text().splitlines()]
    answers = [[row["chosen"], row["rejected"]] if "chosen" in row else [row["messages"][1]["content"]] for row in rows]
    assert store.tokenizer.decode(trained.tolist()).split("<|endoftext|>") == [*chain(*answers), ""]


def test_an_export_with_remote_code_opens_in_transformers_and_here():
    expected = unpack("2-remote-code")
    model = AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True)  # which registers its part
    assert_logits(lambda tokens: model(tokens).logits, expected)
    assert_logits(zoo.load("export")[0], expected)
