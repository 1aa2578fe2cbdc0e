"""What each released format stored still opens whole. The files under tests/stored are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT, metrics
from zoo.data.store import read_store
from zoo.io import checkpoint


@pytest.fixture(params=range(1, checkpoint.FORMAT + 1))
def expected(request):
    """A run that was stopped at step 3 of 6, with its corpus and token store, and what that release made of them."""
    shutil.copytree(ROOT / f"tests/stored/{request.param}", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_the_checkpoint_gives_the_same_logits(expected):
    net, tokenizer = zoo.load("run/checkpoints/last.ckpt")
    assert tokenizer.encode("the cat") == expected["ids"]
    assert net(torch.tensor([expected["ids"]]))[0, -1, :4].tolist() == pytest.approx(expected["logits"], abs=1e-5)


def test_the_run_resumes_to_the_same_loss(expected, zoo_command):
    assert "Resuming at step 3 of 6" in zoo_command("fit", "--config=run/config.yaml")
    assert [row["step"] for row in metrics("run")] == [1, 2, 3, 4, 5, 6]
    assert metrics("run")[-1]["val_loss"] == pytest.approx(expected["final_val_loss"], abs=5e-3)  # Muon may be in bf16


def test_the_token_store_holds_the_text(expected):
    store = read_store(Path("store"))
    assert store.tokenizer.decode([*store.train.tokens, *store.val.tokens]) == Path("corpus.txt").read_text()
