"""A fork goes on from another run's checkpoint under changed settings."""

import csv
import json
from pathlib import Path

import pytest
import torch

from tests.helpers import Observer, assert_identical, callback, losses, metrics, saved, snapshot

CONSTANT = ["--model.decay_share=0", "--keep_every_steps=4"]


class Batches(Observer):
    """Writes down each row that is trained on."""

    def on_train_batch_start(self, trainer, model, batch, index):
        with Path(f"{Path(trainer.default_root_dir).name}.rows").open("a") as file:
            print(*map(tuple, batch.tokens.tolist()), sep="\n", file=file)


WATCH = f"--trainer.callbacks+={__name__}.Batches"


def rows(name):
    return Path(f"{name}.rows").read_text().splitlines()


@pytest.fixture
def fork(fit, zoo_command):
    fit("parent", *CONSTANT, WATCH)

    def run(folder, *argv, status=0, step=4):
        source = f"--ckpt_path=parent/checkpoints/step-{step}.ckpt"
        return zoo_command("fit", source, f"--trainer.default_root_dir={folder}", *argv, status=status)

    return run


def test_a_cooldown_equals_the_straight_run_bit_for_bit(fit, fork):
    before = snapshot("parent")
    assert sorted(path.name for path in Path("parent/checkpoints").glob("step-*")) == [
        f"step-{n}.ckpt" for n in (12, 4, 8)
    ]
    assert "Forking" in fork("cool", "--model.decay_share=0.5", "--trainer.max_steps=10")
    fit("straight", "--model.decay_share=0.5", "--trainer.max_steps=10")
    assert_identical("cool", "straight")
    torch.testing.assert_close(
        *(saved(run)["optimizer_states"][0]["state"] for run in ("cool", "straight")), rtol=0, atol=0
    )
    parent = json.loads(Path("cool/run.json").read_text())["parent"]
    assert parent["step"] == 4 and parent["checkpoint"].endswith("step-4.ckpt") and snapshot("parent") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        ["--model.lr=0.001", "--model.muon_lr=0.005"],
        ["--model.weight_decay=0.5"],
        ["--model.momentum=0.5"],
        ["--model.schedule=Cosine"],
        ["--data.global_batch_size=4"],
        ["--model.objective=MultiTokenPrediction"],
        ["--model.net.context_length=32", "--data.seq_len=32"],
        ["--data.path=other.txt"],
    ],
    ids=lambda change: change[0],
)
def test_each_change_takes_effect_and_the_fork_resumes_exactly(fork, zoo_command, corpus, change):
    Path("other.txt").write_text(corpus.read_text()[::-1])
    fork("whole", *change)
    assert losses("whole")[:2] == losses("parent")[:2] and losses("whole")[-1] != losses("parent")[-1]
    fork("run", *change, *callback("Signal", after=3), status=143)
    assert "Resuming at step 7" in fork("run", *change)
    assert_identical("whole", "run")
    assert "already finished" in zoo_command("fit", "--config=run/config.yaml")
    assert "already finished" in fork("run", *change)


@pytest.mark.slow
def test_a_fork_has_its_own_rates(fork):
    fork("run", "--model.lr=0.0015", "--model.muon_lr=0.01")
    assert metrics("run")[-1]["lr"] == pytest.approx(metrics("parent")[-1]["lr"] / 2)


@pytest.mark.slow
def test_on_the_same_corpus_it_goes_on_from_the_parents_place(fork):
    assert "shuffled" not in fork("half", "--data.global_batch_size=4", WATCH)
    assert rows("half") == rows("parent")[32:64] and metrics("half")[-1]["tokens"] == 64 * 16
    assert "shuffled anew" in fork("short", "--data.seq_len=8", WATCH)
    assert "shuffled anew" in fork("seed", "--seed_everything=1", WATCH) and rows("seed")[:8] != rows("parent")[32:40]


@pytest.mark.slow
def test_a_fork_onto_other_text_keeps_the_bpe(fit, zoo_command, corpus):
    bpe = ["--data.tokenizer=bpe", "--data.vocab_size=270"]
    Path("other.txt").write_text(corpus.read_text().upper())
    fit("parent", *bpe, "--trainer.max_steps=2")
    fit("fork", *bpe, "--trainer.max_steps=3", "--data.path=other.txt", "--ckpt_path=parent/checkpoints/last.ckpt")
    assert saved("fork")["tokenizer"] == saved("parent")["tokenizer"]
    assert "Resuming at step 3" in zoo_command("fit", "--config=fork/config.yaml", "--trainer.max_steps=4")


@pytest.mark.slow
def test_a_fork_is_never_taken_for_another(fit, fork):
    fork("run", "--model.lr=0.001")
    assert "different experiment" in fork("run", "--model.lr=0.002", status=1)
    assert "different experiment" in fork("run", "--model.lr=0.001", step=8, status=1)
    assert "model.net.d_model: 16 there, 32 here" in fork("wide", "--model.net.d_model=32", status=1)
    assert not Path("wide").exists()


@pytest.mark.slow
def test_the_advice_after_a_divergence_works(fit, zoo_command):
    error = fit("run", *callback("Poison", step=6), status=3)
    assert "--ckpt_path run/checkpoints/last.ckpt" in error and "diverged" in zoo_command("runs", "run")
    flags = ["--ckpt_path=run/checkpoints/last.ckpt", "--model.lr=0.001"]
    assert "fork" in zoo_command("fit", *flags, status=1)
    assert "Finished at step 12" in fit("rescued", *flags)


@pytest.mark.slow
def test_runs_lists_what_differs(fit, fork, zoo_command):
    fork("=fork", "--model.lr=0.001")
    fit("wide", *CONSTANT, "--model.net.block.mlp=SwiGLU", *callback("Signal", after=5), status=143)
    table = {row.pop("run"): row for row in csv.DictReader(zoo_command("runs", ".", "--csv").splitlines())}
    differing = ["model.lr", "model.net.block.mlp", "model.net.block.mlp.bias"]
    assert list(table["wide"]) == ["date", "state", "step", "val_loss", "parent", *differing]
    assert [table["wide"][key] for key in ("state", "step", "model.net.block.mlp")] == ["unfinished", "5", "SwiGLU"]
    assert table["'=fork"]["parent"] == "parent at step 4" and table["parent"]["state"] == "finished"
    assert float(table["parent"]["val_loss"]) == metrics("parent")[-1]["val_loss"]
    assert len(zoo_command("runs", "parent", "wide").splitlines()) == 3
    assert "no folder" in zoo_command("runs", status=1)
