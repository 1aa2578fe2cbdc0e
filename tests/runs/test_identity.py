"""A result belongs to the code and settings that made it, and a stored run is always found."""

import inspect
import json
import shutil
import sys
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo
from tests.helpers import ROOT, assert_identical, callback, metrics, saved, snapshot
from zoo import registry
from zoo.runs.identity import RULES
from zoo.runs.metrics import History
from zoo.training import LanguageModel, TextData
from zoo.training import fit as fit_in_python


def add_option(monkeypatch, cls, default):
    """As a later release would."""
    old = cls.__init__
    option = inspect.Parameter("newer", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=bool | None)

    @wraps(old)
    def init(self, *args, **kwargs):
        newer = kwargs.pop("newer", default)
        with monkeypatch.context() as patch:  # Lightning reads the arguments of the constructor that it finds
            patch.setattr(cls, "__init__", old)
            old(self, *args, **kwargs)
        if cls is LanguageModel:
            self.hparams["newer"] = newer

    signature = inspect.signature(old)
    init.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])
    monkeypatch.setattr(cls, "__init__", init)


@pytest.mark.slow
@pytest.mark.parametrize("default", [False, None])
@pytest.mark.parametrize("folder", [[], ["--trainer.default_root_dir=named"]], ids=["default", "named"])
@pytest.mark.parametrize(
    ("cls", "key"), [(zoo.MultiHeadAttention, "model.net.block.attn"), (LanguageModel, "model"), (TextData, "data")]
)
def test_a_new_option_orphans_no_run(zoo_command, corpus, monkeypatch, cls, key, folder, default):
    command = ["fit", "--config=tiny.yaml", "--trainer.max_steps=2", *folder]
    zoo_command(*command, *callback("Signal", after=1), status=143)
    add_option(monkeypatch, cls, default)
    changed = zoo_command(*command, f"--{key}.newer=true", status=1 if folder else 0)
    assert f"{key}.newer" in changed if folder else "Resuming" not in changed
    assert "Resuming at step 1" in zoo_command(*command)


@pytest.fixture
def released():
    """The first release's sample run, as if it lay in its default folder."""
    shutil.copytree(ROOT / "tests/stored/1", ".", dirs_exist_ok=True)
    config = Path("run/config.yaml").read_text()
    Path("old.yaml").write_text(config.replace("default_root_dir: run", "default_root_dir: null"))
    Path("runs").mkdir()
    return Path("run").rename("runs/old-0123456789")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_released_run_is_found_in_its_default_folder(zoo_command, released, has_record):
    if not has_record:
        (released / "run.json").unlink()
    zoo_command("fit", "--config=old.yaml", *callback("Signal", after=1), status=143)
    assert saved(released)["global_step"] == 4
    assert "Resuming at step 4" in zoo_command("fit", "--config=old.yaml")
    assert list(Path("runs").iterdir()) == [released]


@pytest.mark.slow
def test_a_released_run_says_once_what_its_record_lacks(zoo_command, released):
    command = ["fit", "--config=old.yaml"]
    assert "did not record model (its starting weights)" in zoo_command(*command, "--trainer.max_steps=40")
    assert "did not record" not in zoo_command(*command, "--trainer.max_steps=41")
    assert json.loads((released / "run.json").read_text())["rules"] == [1, RULES]


PLUGIN = """\
import torch, zoo
import helpers

GAIN = 2.0
SEEN = []

def squash(x):
    SEEN.append(1)
    return helpers.shift(x).tanh() * GAIN

def unused():
    return 1

class Inner(torch.nn.Module):
    def forward(self, x):
        return x.sin()

@zoo.register
class Mine(zoo.FeedForward):
    '''A docstring.'''

    def __init__(self, d_model, d_ff):
        super().__init__()
        self.inner, self.out = Inner(), torch.nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.out(squash(self.inner(x)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "is_new"),
    [
        ("tanh()", "relu()", True),
        ("sin()", "cos()", True),
        ("2.0", "3.0", True),
        ("x + 1", "x + 2", True),
        ("return 1", "return 2", False),
        ("A docstring", "Another", False),
    ],
)
def test_an_edit_to_anything_that_a_part_uses_is_a_new_experiment(zoo_command, corpus, monkeypatch, old, new, is_new):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(edit):
        Path("mine.py").write_text(edit(PLUGIN))
        Path("helpers.py").write_text(edit("def shift(x):\n    return x + 1\n"))
        flags = ["--plugin=mine.py", "--model.net.block.mlp=Mine", "--trainer.max_steps=1"]
        output = zoo_command("fit", "--config=tiny.yaml", *flags)
        del sys.modules["mine"], sys.modules["helpers"], registry.PARTS["Mine"]
        return output

    run(str)
    assert ("The code differs" if is_new else "already finished") in run(lambda code: code.replace(old, new))


def small(seed=0):
    torch.manual_seed(seed)
    return zoo.GPT(257, 8, 2, 1, 8)


@pytest.mark.slow
def test_what_a_script_changes_is_a_new_experiment(corpus):
    def folder(model):
        return fit_in_python(model, TextData(corpus), max_steps=1, accelerator="cpu")

    def with_sgd(rate):
        class Mine(LanguageModel):
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), rate)

        return Mine(small())

    loaded, frozen = small(), small()
    loaded.load_state_dict(small(1).state_dict())
    frozen.norm.requires_grad_(False)
    models = [LanguageModel(small()), with_sgd(0.1), with_sgd(0.2), LanguageModel(loaded), LanguageModel(frozen)]
    folders = [folder(model) for model in models]
    assert len(set(folders)) == 5 and folder(with_sgd(0.1)) == folders[1]
    numpy_rate = LanguageModel(small(), lr=np.float64(0.003), warmup_steps=np.int64(10))
    assert folder(numpy_rate) == folders[0]


@pytest.mark.slow
def test_a_users_part_may_have_a_built_ins_name(fit):
    fit("built-in", "--model.net.block.mlp=GatedMLP", "--trainer.max_steps=1")
    try:

        @zoo.register
        class GatedMLP(zoo.MLP):
            pass

        fit("own", "--model.net.block.mlp=GatedMLP", "--trainer.max_steps=1")
        assert [type(zoo.load(run)[0].blocks[0].mlp) for run in ("built-in", "own")] == [zoo.GatedMLP, GatedMLP]
    finally:
        registry.PARTS["GatedMLP"] = registry.PARTS.pop("zoo.GatedMLP")
    with pytest.raises(ValueError, match="--plugin"):
        zoo.load("own")


@pytest.mark.slow
@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("is_named", [True, False])
def test_the_folder_that_holds_the_config_goes_on(zoo_command, corpus, move, is_named):
    zoo_command("fit", "--config=tiny.yaml", "--trainer.max_steps=2", *["--trainer.default_root_dir=runs/a"][:is_named])
    [old] = Path("runs").iterdir()
    move(old, "new")
    before = snapshot("runs")
    assert "Resuming at step 2" in zoo_command("fit", "--config=new/config.yaml", "--trainer.max_steps=3")
    assert saved("new")["global_step"] == 3 and snapshot("runs") == before
    assert "Resuming" not in zoo_command("fit", "--config=new/config.yaml", "--trainer.default_root_dir=other")


@pytest.mark.slow
def test_a_run_that_stopped_early_is_finished(fit):
    stopper = (
        "--trainer.callbacks={class_path: EarlyStopping, init_args: {monitor: val_loss, patience: 1, min_delta: 9}}"
    )
    assert "goes on" not in fit("run", stopper)
    before = snapshot("run")
    assert "already finished at step 8" in fit("run", stopper) and snapshot("run") == before
    assert "Resuming at step 8" in fit("run")


def test_a_net_whose_checkpoint_would_not_load_is_refused_before_it_trains(corpus):
    swapped, activation, untied = small(), small(), small()
    swapped.blocks[0].mlp = zoo.SwiGLU(8, 8)
    activation.blocks[0].mlp[1] = torch.nn.ReLU()
    untied.head.weight = torch.nn.Parameter(untied.head.weight.clone())
    cases = {"compile=True": torch.compile(small()), "mlp was": swapped, "mlp.1 was": activation, "head": untied}
    for message, net in cases.items():
        with pytest.raises(ValueError, match=message):
            fit_in_python(LanguageModel(net), TextData(corpus), max_steps=1)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_pythons_and_numpys_random_numbers_resume_exactly(fit):
    Path("noisy.py").write_text(
        "import random, numpy, zoo\n@zoo.register\nclass Noisy(zoo.MLP):\n    def forward(self, x):\n"
        "        return super().forward(x) * (random.random() + numpy.random.rand() if self.training else 1)"
    )
    flags = ["--plugin=noisy.py", "--model.net.block.mlp=Noisy", "--trainer.max_steps=4"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=2), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")


@pytest.mark.parametrize("field", ["max_steps", "identity", "saved"])
def test_a_record_with_a_bad_field_gives_a_message(fit, field):
    fit("run", "--trainer.max_steps=1")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {field: "x"}))
    assert f"no valid {field}" in fit("run", status=1)


def test_a_checkpoint_holds_the_rows_as_one_text(fit):
    fit("run")
    text = saved("run")["run"]["metrics"]
    assert text == Path("run/metrics.csv").read_text() and History.parse(text).rows == metrics("run")
