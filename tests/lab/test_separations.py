"""Three published separations, each at a small size. benchmarks/probes.py runs them in full."""

import re
from functools import partial
from pathlib import Path

import zoo
from zoo.lab.probes.tasks import Parity, Recall
from zoo.lab.probes.trial import Trial, run
from zoo.registry import describe


def outcome(task, rate, steps, width, **options):
    sizes = {"vocab_size": task().vocab_size, "context_length": task().length, "d_model": width, "d_ff": 2 * width}
    net = describe(partial(zoo.GPT, n_heads=2, **sizes, **options))
    return run(Trial("net", "task", net, describe(task), rate, steps), Path())


def test_only_negative_eigenvalues_track_parity_at_four_times_the_length():
    def long_accuracy(attn, positions=zoo.NoPositions, rate=0.02):
        parts = {"block": partial(zoo.TransformerDecoderBlock, attn=attn), "positions": positions}
        return outcome(partial(Parity, length=16), rate, 1000, 64, n_layers=1, **parts).long_accuracy

    # Which rate gets the last answers right differs between processors. As in `zoo probe`, the best one counts.
    negative = partial(zoo.GatedDeltaNet, negative_eigenvalues=True)
    assert any(long_accuracy(negative, rate=rate) >= 0.99 for rate in (0.1, 0.05, 0.02))
    assert long_accuracy(zoo.GatedDeltaNet) < 0.55
    assert long_accuracy(zoo.MultiHeadAttention, zoo.RotaryPositions) < 0.55


def test_recall_takes_two_layers_of_attention():
    recall = partial(outcome, partial(Recall, length=16), 0.005, 500, 32)
    assert recall(n_layers=2).accuracy >= 0.98
    assert recall(n_layers=1).accuracy < 0.5


def test_alibi_keeps_its_loss_at_eight_times_the_length_and_rotary_does_not(fit, zoo_command):
    def growth(positions):
        net = f"--model.net={{positions: {positions}, d_model: 32, n_heads: 4}}"
        fit(positions, net, "--model.lr=0.01", "--trainer.max_steps=80", "--trainer.val_check_interval=80")
        outputs = (zoo_command("validate", positions, f"--data.seq_len={length}") for length in (16, 128))
        short, long = (float(re.search(r"val_loss ([\d.]+)", output)[1]) for output in outputs)
        return long / short

    assert growth("ALiBiPositions") < 1.01
    assert growth("RotaryPositions") > 1.1
