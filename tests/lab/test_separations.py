"""Three published separations, each at a small size. benchmarks/probes.py runs them in full."""

import re
from functools import partial
from pathlib import Path

import pytest

import zoo
from zoo.lab.probes.probe import Probe
from zoo.lab.probes.tasks import Parity, Recall
from zoo.registry import describe


def outcome(task, rate, steps, width, **options):
    sizes = {"vocab_size": task().vocab_size, "context_length": task().length, "d_model": width, "d_ff": 2 * width}
    net = describe(partial(zoo.GPT, n_heads=2, **sizes, **options))
    trial = Probe("net", "task", net, describe(task), rate, steps).trial(Path())
    return trial.train(trial).rows[-1]


@pytest.mark.slow
def test_only_negative_eigenvalues_track_parity_at_four_times_the_length():
    def long_accuracies(attn, positions=zoo.NoPositions):
        parts = {"block": partial(zoo.TransformerDecoderBlock, attn=attn), "positions": positions}
        for rate in (0.1, 0.05, 0.02):  # every side gets them all and, as in `zoo probe`, its best one counts
            yield outcome(partial(Parity, length=16), rate, 1000, 64, n_layers=1, **parts)["long_accuracy"]

    assert any(accuracy >= 0.99 for accuracy in long_accuracies(partial(zoo.GatedDeltaNet, negative_eigenvalues=True)))
    assert max(long_accuracies(zoo.GatedDeltaNet)) < 0.55
    assert max(long_accuracies(zoo.MultiHeadAttention, zoo.RotaryPositions)) < 0.55


@pytest.mark.slow
def test_recall_takes_two_layers_of_attention():
    recall = partial(outcome, partial(Recall, length=16), 0.005, 500, 32)
    assert recall(n_layers=2)["accuracy"] >= 0.98
    assert recall(n_layers=1)["accuracy"] < 0.5


@pytest.mark.slow
def test_alibi_keeps_its_loss_at_eight_times_the_length_and_rotary_does_not(fit, zoo_command):
    def growth(positions):
        net = f"--model.net={{positions: {positions}, d_model: 32, n_heads: 4}}"
        fit(positions, net, "--model.lr=0.01", "--trainer.max_steps=80", "--trainer.val_check_interval=80")
        outputs = (zoo_command("validate", positions, f"--data.seq_len={length}") for length in (16, 128))
        short, long = (float(re.search(r"val_loss ([\d.]+)", output)[1]) for output in outputs)
        return long / short

    assert growth("ALiBiPositions") < 1.01
    assert growth("RotaryPositions") > 1.1
