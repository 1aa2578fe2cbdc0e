"""Whatever can change the weights makes another experiment, unless it is declared free."""

import argparse
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, TQDMProgressBar

import zoo
from tests.helpers import Crash, saved, snapshot
from zoo import registry
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.runs.contents import Contents
from zoo.runs.identity import Sketch
from zoo.training import LanguageModel, TextData
from zoo.training import fit as fit_in_python
from zoo.training.job import Job

QUICK = {"max_steps": 2, "accelerator": "cpu", "precision": "32-true"}


def small(seed=0):
    torch.manual_seed(seed)
    return zoo.GPT(257, 16, 2, 1, 8)


def train(net, model=None, **options):
    return fit_in_python(model or LanguageModel(net), TextData("corpus.txt"), **QUICK | options)


class Renormalise(Callback):
    def __init__(self, norm=1.0):
        self.norm = norm

    def on_train_batch_end(self, trainer, model, *_):
        weight = model.net.embedding.weight.data
        weight *= self.norm / weight.norm(dim=1, keepdim=True)


class Watch(Callback):
    observes_only = True


def test_pretrained_models_that_differ_in_one_late_value_are_two_experiments(corpus):
    base = train(small())
    one, other = zoo.load(base)[0], zoo.load(base)[0]
    other.embedding.weight.data[200, 3] += 1e-3
    assert len({train(one), train(other), base}) == 3


@pytest.mark.parametrize("is_finished", [True, False])
def test_weights_drawn_by_hand_at_another_scale_are_another_experiment(corpus, capsys, is_finished):
    def drawn(std):
        net = small()
        for weight in net.parameters():
            torch.nn.init.normal_(weight, std=std)
        return net

    if is_finished:
        train(drawn(0.02))
    else:
        with pytest.raises(OSError, match="power cut"):
            train(drawn(0.02), save_every_steps=1, callbacks=Crash(2))
    train(drawn(0.5))
    assert len(list(Path("runs").iterdir())) == 2 and "The starting weights differ" in capsys.readouterr().out


@pytest.mark.slow
def test_an_unseeded_script_resumes_its_unfinished_run_but_not_its_finished_one(corpus, capsys):
    with pytest.raises(OSError, match="power cut"):
        train(small(1), save_every_steps=1, callbacks=Crash(2))
    resumed = train(small(2))
    assert "Resuming at step 1" in capsys.readouterr().out
    whole = train(small(1), default_root_dir="whole")
    torch.testing.assert_close(saved(resumed)["state_dict"], saved(whole)["state_dict"], rtol=0, atol=0)
    assert train(small(1)) == resumed and "already finished" in capsys.readouterr().out
    assert train(small(2)) != resumed


def test_a_sketch_tells_draws_from_changes():
    torch.manual_seed(0)
    for size in (16, 64, 1000, 100_000):
        for draw in (torch.randn, torch.rand):
            assert all(Sketch.of(draw(size)).is_drawn_like(Sketch.of(draw(size))) for _ in range(50))
    weight = torch.randn(10_000)
    for changed in (weight + 0.01 * torch.randn(10_000), 1.2 * torch.randn(10_000), torch.randn(10_000) + 0.2):
        assert not Sketch.of(weight).is_drawn_like(Sketch.of(changed))


@pytest.mark.slow
def test_fit_goes_on_with_the_model_that_it_has_trained(corpus, capsys):
    model = LanguageModel(small())
    folder = train(None, model)
    assert train(None, model) == folder and "already finished" in capsys.readouterr().out
    assert train(None, model, max_steps=3) == folder and "Resuming at step 2" in capsys.readouterr().out
    assert train(None, model, gradient_clip_val=0.5) != train(small(), gradient_clip_val=0.5)


@pytest.mark.slow
def test_callbacks_count_unless_they_only_observe(corpus):
    plain = train(small())
    used = Renormalise()
    acting = [train(small(), callbacks=one) for one in (used, Renormalise(2.0))]
    assert len({plain, *acting}) == 3
    assert train(small(), callbacks=Renormalise()) == train(small(), callbacks=used) == acting[0]
    assert train(small(), callbacks=[Watch(), TQDMProgressBar(), ModelSummary(), ModelCheckpoint()]) == plain


@pytest.mark.slow
def test_hooks_and_attributes_that_a_script_sets_count(corpus):
    class Scaled(LanguageModel):
        scale = 1.0

        def training_step(self, batch, batch_idx):
            return self.scale * super().training_step(batch, batch_idx)

    def hooked(factor):
        net = small()
        net.norm.register_forward_hook(lambda module, args, output: output * factor)
        return net

    by_hand = Scaled(small())
    by_hand.scale = 2.0
    folders = [train(small()), train(hooked(2)), train(hooked(3)), train(None, Scaled(small())), train(None, by_hand)]
    assert len(set(folders)) == 5 and train(hooked(2)) == folders[1]


ARGS, CALLS = argparse.Namespace(scale=1.0, out="a"), []


class Scripted(LanguageModel):
    factor = 1.0

    def training_step(self, batch, batch_idx):
        CALLS.append(batch_idx)
        return ARGS.scale * self.factor * super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_the_global_values_that_the_code_reads_count(corpus, monkeypatch):
    first = train(None, Scripted(small()))
    monkeypatch.setattr(ARGS, "out", "b")
    assert train(None, Scripted(small())) == first
    monkeypatch.setattr(ARGS, "scale", 2.0)
    second = train(None, Scripted(small()))
    monkeypatch.setattr(Scripted, "factor", 3.0)
    assert len({first, second, train(None, Scripted(small()))}) == 3


NORM = 1.0


class RenormaliseToGlobal(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        weight = model.net.embedding.weight.data
        weight *= NORM / weight.norm(dim=1, keepdim=True)


def test_a_constant_that_a_callback_reads_counts_also_within_one_process(corpus, monkeypatch):
    first = train(small(), callbacks=RenormaliseToGlobal())
    monkeypatch.setitem(globals(), "NORM", 2.0)  # as in a notebook's next cell
    assert train(small(), callbacks=RenormaliseToGlobal()) != first


def test_planning_opens_a_checkpoint_again_only_if_it_was_replaced(corpus, monkeypatch):
    def job():
        return Job(LanguageModel(small()), TextData(corpus), default_root_dir="run", **QUICK | {"max_steps": 3})

    train(small(), default_root_dir="run")
    reads, read = [], checkpoint.read
    monkeypatch.setattr(checkpoint, "read", lambda path, **options: reads.append(path) or read(path, **options))
    first, second = job(), job()
    first.train()
    assert len(reads) == 2 and first.step == 3
    second.train()
    assert second.was_finished


def test_a_finished_run_does_not_grow_from_another_draw(corpus):
    assert train(small(1)) != train(small(2), max_steps=3)


def test_contents_are_hashed_whole_and_files_by_their_bytes():
    def hashed(value):
        return Contents(reads_files=True).summary(value)

    large = torch.zeros(100_000)
    changed = large.clone()
    changed[77_777] = 1
    assert hashed({"x": [large]}) == hashed({"x": [large.clone()]}) != hashed({"x": [changed]})
    assert hashed(large.numpy()) != hashed(changed.numpy()) and hashed({1, 2}) == hashed({2, 1})
    Path("data").mkdir()
    Path("data/a.txt").write_text("one")
    shutil.copytree("data", "moved")
    before, word = hashed("data"), hashed(["data", "is", "a", "word"])
    assert hashed("moved") == before
    Path("data/run").mkdir()
    Path("data/run/run.json").write_text("{}")
    assert hashed("data") == before and hashed(argparse.Namespace(root="data")) == hashed(
        argparse.Namespace(root="moved")
    )
    one, other = [1], [2]
    assert hashed([[one, one, other, one, other], large]) != hashed([[one, other, other, one, other], large])
    assert hashed(np.random.default_rng(1)) != hashed(np.random.default_rng(2))
    assert hashed(np.random.default_rng()) == hashed(np.random.default_rng())
    Path("data/a.txt").write_text("two")
    assert hashed("data") != before and hashed(["data", "is", "a", "word"]) == word


def test_one_id_in_a_large_token_file_counts():
    ids = np.zeros(3_000_000, np.uint16)

    def identity():
        ids.tofile("train.bin")
        return TextData("train.bin", seq_len=8).identity()

    before = identity()
    assert identity() == before
    ids[5000] = 1  # between two samples
    assert identity() != before


def test_of_two_jobs_on_one_folder_the_second_never_overwrites_the_first(corpus):
    def job(lr):
        return Job(LanguageModel(small(), lr=lr), TextData(corpus), default_root_dir="run", **QUICK)

    first, other, same = job(0.01), job(0.02), job(0.01)
    first.train()
    before = snapshot("run")
    with pytest.raises(ZooError, match=r"model\.lr: 0.01 there, 0.02 here"):
        other.train()
    same.train()
    assert same.was_finished
    assert {path: x for path, x in snapshot("run").items() if path.name != ".lock"}.items() <= before.items()


def test_pythons_fit_checks_the_model(corpus):
    @zoo.register
    class Peeks(zoo.MLP):
        def forward(self, x):
            return super().forward(x) + x.mean(1, keepdim=True)

    def net():
        return zoo.GPT(257, 16, 2, 1, 8, block=partial(zoo.TransformerDecoderBlock, mlp=Peeks))

    with pytest.raises(ZooError, match="causal"):
        train(net())
    assert not Path("runs").exists()


PART = """\
import zoo
from neighbour import GAIN

@zoo.register
class Mine(zoo.MLP):
    def forward(self, x):
        return super().forward(x).relu() * GAIN
"""


@pytest.mark.slow
def test_a_run_keeps_its_code_and_refuses_other_code(fit, zoo_command, monkeypatch):
    def forget():
        del sys.modules["mine"], sys.modules["neighbour"], registry.PARTS["Mine"]

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(PART)
    Path("neighbour.py").write_text("GAIN = 2.0\n")
    output = fit("run", "--plugin=mine.py", "--model.net.block.mlp=Mine", "--trainer.max_steps=2")
    forget()
    Path("mine.py").write_text(PART.replace("relu()", "relu().square()"))
    for command in (["validate", "run"], ["generate", "run"], ["fit", "--config=run/config.yaml"]):
        error = zoo_command(*command, "--plugin=mine.py", status=1)
        assert "Mine" in error and "run/code" in error
    forget()
    for name in ("mine.py", "neighbour.py"):
        Path(name).unlink()
    assert zoo_command("validate", "run", "--plugin=run/code/mine.py").splitlines()[-1] in output
    del sys.modules["neighbour"]


@pytest.mark.slow
def test_a_run_records_each_start(fit):
    fit("run", "--trainer.max_steps=1")
    fit("run", "--trainer.max_steps=2")
    first, second = json.loads(Path("run/run.json").read_text())["starts"]
    assert (first["step"], second["step"]) == (0, 1) and first["date"] <= second["date"]
    assert first["versions"]["torch"].startswith(torch.__version__[:4]) and "cpu, fp32" in first["hardware"]
    assert first["git_commit"] is None


@pytest.mark.slow
def test_validate_refuses_a_corpus_whose_held_out_text_has_moved(fit, zoo_command, corpus):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text(corpus.read_text())
    Path("texts/b.txt").write_text(corpus.read_text().upper())
    fit("run", "--data.path=texts", "--trainer.max_steps=1")
    zoo_command("validate", "run")
    Path("texts/a.txt").rename("texts/c.txt")
    assert "no longer gives the text that it held out" in zoo_command("validate", "run", status=1)
    zoo_command("validate", "run", "--data.path=texts")


@pytest.mark.parametrize("key", ["trainer.default_root_dir", "ckpt_path"])
def test_a_url_is_no_folder(zoo_command, corpus, key):
    assert "is a URL" in zoo_command("fit", "--config=tiny.yaml", f"--{key}=memory://bucket/run", status=1)
    assert not Path("memory:").exists()


def test_a_metrics_file_that_a_spreadsheet_has_saved_stops_nothing(fit, zoo_command):
    fit("run", "--trainer.max_steps=2")
    text, listed = Path("run/metrics.csv").read_text(), zoo_command("runs", "run")
    Path("run/metrics.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert zoo_command("runs", "run") == listed
    Path("run/metrics.csv").write_text(text.replace(",", ";"))
    assert "already finished" in fit("run", "--trainer.max_steps=2") and "Wrote" in zoo_command("export", "run", "out")


class Spoil(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == 11:
            model.net.norm.weight.data *= -30


@pytest.mark.slow
def test_a_last_validation_that_is_clearly_worse_is_named(fit, zoo_command):
    output = fit("run", f"--trainer.callbacks+={__name__}.Spoil")
    for text in (output, zoo_command("export", "run", "out")):
        assert "clearly worse than the best" in text and "run/checkpoints/best.ckpt" in text
    assert "clearly worse" not in fit("sound") + zoo_command("export", "run/checkpoints/best.ckpt", "best")
