"""The ideas in examples/recipes.py train, validate by their own loss, and resume exactly."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import ROOT, ZOO, assert_identical, assert_same_curve, callback, finish, metrics, saved, start
from zoo.errors import ZooError
from zoo.training import LanguageModel, TextData
from zoo.training import fit as fit_in_python

PLUGIN = f"--plugin={ROOT / 'examples/recipes.py'}"
TEACHER = ["--model.objective=FadingTeacher", "--model.objective.teacher=teacher"]
SCHEDULE_FREE = ["--model.optimizer=ScheduleFreeSGD", "--model.lr=0.5", "--model.decay_share=0"]
IDEAS = [["--model.objective=Denoising"], ["--model.objective=PerRow"], TEACHER, SCHEDULE_FREE]


@pytest.fixture
def teacher(fit):
    fit("teacher", "--model.net.block.mlp=MixtureOfExperts", "--model.net.dropout=0.3", "--trainer.max_steps=4")


@pytest.mark.slow
@pytest.mark.parametrize("idea", IDEAS, ids=lambda idea: idea[0])
def test_it_learns_resumes_exactly_and_scores_what_it_saves(fit, zoo_command, teacher, idea):
    fit("whole", PLUGIN, *idea)
    first, *_, last = (row["val_loss"] for row in metrics("whole") if "val_loss" in row)
    assert last < first
    fit("run", PLUGIN, *idea, *callback("Signal", after=5), status=143)
    fit("run", PLUGIN, *idea)
    assert_identical("whole", "run")
    scored = re.search(r"val_loss ([\d.]+)", zoo_command("validate", "run", PLUGIN))
    assert float(scored[1]) == pytest.approx(last, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("idea", "strategy"), [(IDEAS[1], "ddp"), (TEACHER, "ddp"), (TEACHER, "fsdp2"), (SCHEDULE_FREE, "fsdp2")]
)
def test_two_ranks_that_stop_and_resume_equal_one(fit, teacher, idea, strategy):
    fit("one", PLUGIN, *idea)
    flags = ["--trainer.default_root_dir=two", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    finish(start(*ZOO, "fit", "--config=tiny.yaml", PLUGIN, *idea, *flags, *callback("Signal", after=5)), 143)
    finish(start(*ZOO, "fit", "--config=tiny.yaml", PLUGIN, *idea, *flags))
    assert_same_curve("one", "two", tolerance=1e-3)
    torch.testing.assert_close(saved("one")["state_dict"], saved("two")["state_dict"], rtol=0, atol=2e-2)


def test_validation_follows_the_objective(corpus):
    @zoo.register
    class Doubled(zoo.Objective):
        def forward(self, net, batch):
            return {"train_loss": 2 * net(batch.tokens, targets=batch.targets) * batch.n_targets}

    def first_score(objective):
        torch.manual_seed(0)
        model = LanguageModel(zoo.GPT(257, 16, 2, 1, 16), objective=objective)
        return metrics(fit_in_python(model, TextData(corpus), max_steps=1, num_sanity_val_steps=-1))[0]["val_loss"]

    assert first_score(Doubled) == pytest.approx(2 * first_score("NextToken"))


@pytest.mark.slow
def test_a_loss_per_row_is_divided_by_the_rows_of_the_global_batch(fit):
    fit("tokens", "--model.optimizer=adamw")
    fit("rows", PLUGIN, "--model.objective=PerRow", "--model.optimizer=adamw", "--data.micro_batch_size=2")
    ours, theirs = ([row["train_loss"] for row in metrics(run)] for run in ("rows", "tokens"))
    assert ours == pytest.approx(theirs, abs=1e-4) and "val_bpb" not in metrics("rows")[-1]


@pytest.mark.parametrize("reduce", [lambda losses: losses.mean(), lambda losses: losses.mean(1).sum()])
def test_a_mean_in_place_of_a_sum_is_refused(corpus, reduce):
    @zoo.register
    class Mean(zoo.Objective):
        def forward(self, net, batch):
            losses = F.cross_entropy(net(batch.tokens).transpose(1, 2), batch.targets, reduction="none")
            return {"train_loss": losses.sum(), "extra": reduce(losses)}

    model = LanguageModel(zoo.GPT(257, 16, 2, 1, 16), objective=Mean)
    with pytest.raises(ZooError, match="'extra' does not grow"):
        fit_in_python(model, TextData(corpus), max_steps=1)
    fit_in_python(model, TextData(corpus), max_steps=1, allow_breach=["objective"])


@pytest.mark.slow
def test_a_teacher_is_not_saved_counted_or_trained_but_it_belongs_to_the_identity(fit, teacher):
    plain, taught = fit("plain"), fit("run", PLUGIN, *TEACHER)
    assert plain.splitlines()[0] == taught.splitlines()[0]
    assert saved("run")["state_dict"].keys() == saved("plain")["state_dict"].keys()
    assert metrics("run")[0].keys() - metrics("plain")[0].keys() == {"teacher_loss"}  # and no balance loss
    fit("teacher", "--model.net.block.mlp=MixtureOfExperts", "--model.net.dropout=0.3", "--trainer.max_steps=6")
    assert "its teacher" in fit("run", PLUGIN, *TEACHER, status=1)


def test_a_teacher_that_training_moves_is_saved(corpus):
    @zoo.register
    class Averaged(zoo.NextToken):
        def __init__(self, d_model, vocab_size):
            super().__init__(d_model, vocab_size)
            self.teacher = zoo.GPT(vocab_size, d_model, 2, 1, 16).requires_grad_(False)

        def begin_step(self, step, total):
            self.teacher.norm.weight.data.fill_(step + 2)

    model = LanguageModel(zoo.GPT(257, 16, 2, 1, 16), objective=Averaged)
    folder = fit_in_python(model, TextData(corpus), max_steps=2)
    assert saved(folder)["state_dict"]["objective.teacher.norm.weight"].unique().item() == 3


def test_a_part_learns_the_step(fit):
    Path("growing.py").write_text(
        "import zoo\nSEEN = []\n@zoo.register\nclass Growing(zoo.MLP):\n"
        "    def begin_step(self, step, total):\n        SEEN.append((step, total))\n"
    )
    flags = ["--plugin=growing.py", "--model.net.block.mlp=Growing", "--model.net.n_layers=1"]
    fit("run", *flags, "--trainer.max_steps=3", "--data.micro_batch_size=4")
    assert sys.modules["growing"].SEEN[-3:] == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.slow
def test_when_a_schedule_free_run_validates_does_not_change_it(fit):
    fit("often", PLUGIN, *SCHEDULE_FREE, "--trainer.val_check_interval=1")
    fit("once", PLUGIN, *SCHEDULE_FREE, "--trainer.val_check_interval=12")
    torch.testing.assert_close(saved("often")["state_dict"], saved("once")["state_dict"], rtol=0, atol=0)
    weights = saved("once")
    assert not weights["state_dict"]["net.norm.weight"].equal(weights["training_weights"]["net.norm.weight"])
