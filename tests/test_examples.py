import zoo
from examples import forecast, train_in_python
from tests.helpers import ROOT, metrics


def test_the_plugin_passes_its_checks_and_learns(fit, zoo_command):
    assert zoo_command("check", "GatedAttention", "--plugin", ROOT / "examples/gated_attention.py").count("ok ") == 16
    fit("run", "--config", ROOT / "examples/gated_attention.yaml", "--model.lr=0.03")
    assert zoo.load("run")[0].blocks[0].attn.gate_offset == 1.0 and metrics("run")[-1]["val_loss"] < 3


def test_the_forecast_beats_the_last_value():
    error, baseline = forecast.main()
    assert error < baseline / 3


def test_training_in_python(corpus, capsys):
    assert train_in_python.main(str(corpus), steps=10).startswith("def ")
    assert "step 10/10" in capsys.readouterr().out
