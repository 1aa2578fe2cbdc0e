import sys

import pytest

import zoo
from examples import train_in_python
from tests.helpers import ROOT, metrics


@pytest.mark.slow
def test_the_plugin_passes_its_checks_and_learns(fit, zoo_command):
    assert zoo_command("check", "GatedAttention", "--plugin", ROOT / "examples/gated_attention.py").count("ok ") == 20
    fit("run", "--config", ROOT / "examples/gated_attention.yaml", "--model.lr=0.03")
    assert zoo.load("run")[0].blocks[0].attn.gate_offset == 1.0 and metrics("run")[-1]["val_loss"] < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "least"),
    [
        ("translate", "val_exact", 0.95),
        ("classify_images", "val_accuracy", 0.95),
        ("caption_images", "val_exact", 0.9),
        ("forecast", "val_skill", 0.8),
    ],
)
def test_another_model_learns_its_task(zoo_command, name, metric, least):
    zoo_command("fit", f"--config={ROOT}/examples/{name}.yaml", "--trainer.default_root_dir=run")
    assert metrics("run")[-1][metric] >= least
    sys.modules.pop("images", None)


def test_training_in_python(corpus, capsys):
    assert train_in_python.main(str(corpus), steps=10).startswith("def ")
    assert "step 10/10" in capsys.readouterr().out
