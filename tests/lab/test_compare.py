import csv
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, ZOO, finish, snapshot, start, wait_for
from zoo.lab import comparison
from zoo.lab.statistics import paired_difference, t_critical
from zoo.training.experiment import differences


@pytest.fixture
def compare(zoo_command, corpus, monkeypatch):
    """`zoo compare` with its runs in this process, which saves their start-up."""
    from zoo.cli import main

    monkeypatch.setattr(comparison, "_fit", lambda arguments: (main(["fit", *arguments]), "", 0))
    return lambda *argv, status=0: zoo_command("compare", *argv, "--out=out", status=status)


def results():
    with Path("out/results.csv").open() as file:
        return list(csv.DictReader(file))


def test_t_critical_matches_the_tables():
    assert [t_critical(n) for n in (1, 2, 4, 30, 1000)] == pytest.approx([12.706, 4.303, 2.776, 2.042, 1.962], abs=1e-3)


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_equal_variants_differ_in_5_percent_of_comparisons(seeds):
    draw = np.random.default_rng(seeds)
    pairs = draw.normal(2, 0.05, (4000, 1, seeds)) + draw.normal(0, 0.01, (4000, 2, seeds))  # a seed moves both alike
    verdicts = [paired_difference(*pair).verdict for pair in pairs]
    assert [verdicts.count(word) / 4000 for word in ("better", "worse")] == pytest.approx([0.025, 0.025], abs=0.008)


def test_a_crippled_rate_reads_worse_and_a_divergence_stops_nothing(compare):
    output = compare("tiny.yaml", "--vary", "model.lr=0.01,1e30,1e-6,0.01,0.03", "--model.optimizer=adamw")
    rows = results()
    assert [row["verdict"] for row in rows] == ["baseline", "diverged", "worse", "within noise", "better"]
    assert rows[2]["settings"] == "model.lr: 0.01 -> 1e-06"
    assert 0 < float(rows[2]["ci_low"]) < float(rows[2]["difference"]) < float(rows[2]["ci_high"])
    assert float(rows[3]["difference"]) == 0 < float(rows[3]["val_bpb_std"])  # the same seed, the same batches
    assert "diverged on 3 of 3 seeds" in Path("out/report.md").read_text() and "equal tokens" not in output
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")

    before = snapshot("out/runs")
    assert "15 of 15 runs are already done" in compare(
        "tiny.yaml", "--vary", "model.lr=0.01,1e30,1e-6,0.01,0.03", "--model.optimizer=adamw"
    )
    assert snapshot("out/runs") == before


def test_one_seed_unequal_tokens_and_names_that_stay_text(compare):
    name = "=1+1|<b>$x^$.yaml"
    Path(name).write_text(Path("tiny.yaml").read_text().replace("path:", "tokenizer: bpe, seq_len: 8, path:"))
    output = compare("tiny.yaml", name, "--seeds=1")
    assert [(row["variant"], row["verdict"]) for row in results()][1] == ("'=1+1|<b>$x^$", "no verdict")
    assert "did not train on equal tokens" in output and "tokenizers differ" in output
    assert r"| =1+1\|\<b>\$x^\$ |" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--vary=data.val_share=0.1,0.2"], "different validation text"),
        (["--vary=model.net.n_heads=2,3"], "n_heads=3: d_model (16) must be divisible"),
        (["--vary=model.net.block.mlp=MLP,UnusedParameter"], "'gradients'"),
        (["--vary=model.lr=0.1,0.2", "--seed_everything=1"], "does not take --seed_everything"),
        (["--vary=model.lr=0.1,0.2", "--seeds=0"], "--seeds"),
        (["--vary=model.lr"], "names no values"),
        ([], "two or more"),
    ],
)
def test_every_variant_is_checked_before_any_trains(compare, argv, message):
    import zoo
    from tests.lab.test_checks import UnusedParameter

    zoo.register(UnusedParameter)
    assert message in compare("tiny.yaml", *argv, status=1) and not Path("out").exists()


def test_an_interrupted_comparison_with_a_plugin_goes_on(corpus):
    command = [*ZOO, "compare", "tiny.yaml", "--vary", "model.net.block.attn=MultiHeadAttention,GatedAttention"]
    command += ["--plugin", f"{ROOT}/examples/gated_attention.py", "--seeds=1", "--out=out", "--trainer.max_steps=80"]
    process = start(*command)
    wait_for(Path("out/runs/variant2-seed0/checkpoints/last.ckpt").exists, process)
    process.send_signal(signal.SIGTERM)
    assert "The same command goes on" in finish(process, 143)
    before = snapshot("out/runs/variant1-seed0")
    assert "2 runs are already done" in finish(start(*command))
    assert snapshot("out/runs/variant1-seed0") == before and len(results()) == 2


def test_another_model_does_not_hide_the_other_differences():
    old = {"model.net": "GPT", "model.net.d_model": 8}
    new = {"model.net": "LoopedGPT", "model.net.d_model": 16, "model.net.n_loops": 2}
    assert differences(old, new) == ["model.net", "model.net.d_model"]
