import csv
import json
import math
import os
import re
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models, pre_tokenizers

import zoo
from tests.helpers import ROOT, ZOO, assert_identical, finish, metrics, snapshot, start, wait_for
from tests.training.test_recipe import RowNormalisedMuon, Soap
from zoo.cli.architecture import describe_net, with_vocabulary
from zoo.cli.settings import Settings
from zoo.cli.yaml_files import presets
from zoo.errors import ZooError
from zoo.io.export import export
from zoo.lab.comparison import plots, timing
from zoo.lab.comparison.ladder import grown
from zoo.lab.comparison.metric import Metric
from zoo.lab.comparison.schedule import choose_workers
from zoo.lab.comparison.tuning import RateSearch
from zoo.lab.tables import escaped, write_latex
from zoo.lab.workers import Workers
from zoo.models.build import skeleton
from zoo.runs.identity import RULES, RunIdentity, differences

PLUGIN = """import zoo
def slope(): return {}
@zoo.register
class Sloped(zoo.MLP):
    def forward(self, x): return slope() * super().forward(x)
"""


@pytest.fixture
def compare(zoo_command, corpus, monkeypatch):
    """`zoo compare`, with its workers' jobs done in this process, and with empty pictures."""

    def run_here(workers, function, jobs, on_result=lambda *_: None):
        results = []
        for job in jobs:
            try:
                results.append(function(job))
            except ZooError as error:
                raise ZooError(f"{job}: {error}") from None
            on_result(job, results[-1])
        return results

    monkeypatch.setattr(Workers, "map", run_here)
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: path.touch())
    return lambda *argv, status=0: zoo_command("compare", *argv, "--out=out", status=status)


@pytest.fixture
def step_takes(monkeypatch):
    """Sets the seconds that a step is timed at, as a function of the model's layers."""

    def set_seconds(seconds):
        monkeypatch.setattr(timing, "_time", lambda one: ([seconds(one.net["init_args"]["n_layers"])], ["val_bpb"]))

    return set_seconds


def results(name="results"):
    with Path(f"out/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def column(key, name="results"):
    return [row[key] for row in results(name)]


@pytest.mark.slow
def test_a_crippled_rate_reads_worse_and_a_divergence_stops_nothing(compare):
    argv = ["tiny.yaml", "--vary", "model.lr=0.01,1e30,1e-6,0.01,0.03", "--model.optimizer=adamw"]
    output = compare(*argv)
    rows = results()
    assert column("verdict") == ["baseline", "diverged", "worse", "within noise", "better"]
    assert rows[2]["settings"] == "model.lr: 0.01 -> 1e-06"
    assert 0 < float(rows[2]["ci_low"]) < float(rows[2]["difference"]) < float(rows[2]["ci_high"])
    assert float(rows[3]["difference"]) == 0 < float(rows[3]["val_bpb_std"])  # the same seed, the same batches
    assert "diverged on 3 of 3 seeds" in Path("out/report.md").read_text() and "equal tokens" not in output
    for words in ("12 runs to train", "rates were not tuned", "all 4 verdicts hold", "within noise (detectable gain"):
        assert words in output
    released = "variant,settings,parameters,tokens,tokens_per_second,seeds,diverged,val_bpb_mean,val_bpb_std,difference"
    assert Path("out/results.csv").read_text().startswith(f"{released},ci_low,ci_high,verdict,")

    before = snapshot("out/runs")
    assert "15 of 15 runs are already done" in compare(*argv)
    assert snapshot("out/runs") == before


@pytest.mark.slow
def test_patterns_of_blocks_differ_block_by_block_and_a_missed_budget_is_named(compare):
    Path("hybrid.yaml").write_text("model.net.blocks: [{attn: GatedShortConv}, {}]")
    Path("wide.yaml").write_text("model.net.block.mlp: {class_path: MixtureOfExperts, d_expert: 512}")
    argv = ["tiny.yaml", "hybrid.yaml", "wide.yaml", "--config=tiny.yaml", "--seeds=1", "--equal=flops"]
    output = compare(*argv, "--trainer.max_steps=1")
    changes = column("settings")[1]
    assert "model.net.blocks.0.attn: MultiHeadAttention -> GatedShortConv" in changes and "blocks.1" not in changes
    assert output.count("in whole steps, wide costs") == 2  # before training, and in the report


@pytest.mark.slow
def test_one_seed_unequal_tokens_and_names_that_stay_text(compare):
    name = "=1+1|<b>$x^$.yaml"
    Path(name).write_text(Path("tiny.yaml").read_text().replace("path:", "tokenizer: bpe, seq_len: 8, path:"))
    output = compare("tiny.yaml", name, "--seeds=1")
    assert [(row["variant"], row["verdict"]) for row in results()][1] == ("'=1+1|<b>$x^$", "no verdict")
    assert "did not train on equal tokens" in output and "tokenizers differ" in output
    assert r"| =1+1\|\<b>\$x^\$ |" in Path("out/report.md").read_text()
    assert escaped("__init__ d_model ~~a~~ [b](c)") == r"\_\_init\_\_ d_model \~\~a\~\~ [b\](c)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--vary=data.val_share=0.1,0.2"], "different validation text"),
        (["--vary=model.net.n_heads=2,3"], "n_heads=3: d_model (16) must be divisible"),
        (["--vary=model.net.block.mlp=MLP,UnusedParameter"], "'gradients'"),
        (["--vary=model.lr=0.1,0.2", "--seed_everything=1"], "does not take --seed_everything"),
        (["--vary=model.lr=0.1,0.2", "--trainer.max_time=00:00:01:00"], "--equal seconds"),
        (["--vary=data.tokenizer=lossy.json,bytes"], "unknown token"),
        (["--vary=model.lr=0.1,0.2", "--seeds=0"], "--seeds"),
        (["--vary=model.lr=0.1,0.2", "--workers=0"], "--workers"),
        (["--vary=model.lr=0.1,0.2", "--workers=2", "--trainer.devices=2"], "--workers"),
        (["--vary=model.lr=0.1,0.2", "--equal=bytes"], "--equal"),
        (["--vary=model.lr"], "names no values"),
        (["--vary=model.lr=0.1,0.2", "--maximize"], "goes with a --metric"),
        ([], "two or more"),
        (["--ladder=0"], "--ladder must be"),
        (["--ladder=many"], "--ladder must be"),
        (["--ladder=2", "--grow=head"], "Did you mean heads?"),
        (["--vary=model.lr=0.1,0.2", "--grow=depth"], "--grow goes with"),
        (["--ladder=model.net.d_model=32,16"], "from the smallest"),
        (["--ladder=model.net.d_model=16,32", "--vary=model.net.d_model=8,16"], "both set"),
    ],
)
def test_every_variant_is_checked_before_any_trains(compare, argv, message):
    from tests.checks.test_checks import UnusedParameter

    zoo.register(UnusedParameter)
    lossy = Tokenizer(models.WordLevel({"<unk>": 0, "the": 1, "<|endoftext|>": 2}, unk_token="<unk>"))
    lossy.pre_tokenizer = pre_tokenizers.Whitespace()
    lossy.save("lossy.json")
    assert message in compare("tiny.yaml", *argv, status=1) and not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "values"), [("trainer.precision", ["32-true", "bf16-true"]), ("data.micro_batch_size", ["8", "4"])]
)
def test_results_follow_settings_not_position(compare, key, values):
    flags = ["--seeds=1", "--model.net.dropout=0.1", "--trainer.max_steps=4"]
    compare("tiny.yaml", f"--vary={key}={','.join(values)}", *flags)
    one, other = column("val_bpb_mean")
    assert "2 of 2 runs are already done" in compare("tiny.yaml", f"--vary={key}={','.join(values[::-1])}", *flags)
    assert column("val_bpb_mean") == [other, one] and one != other


@pytest.mark.slow
def test_runs_of_another_length_are_never_grown(compare, fit):
    argv = ["tiny.yaml", "--vary=model.lr=0.01,0.02", "--seeds=1"]
    compare(*argv, "--trainer.max_steps=4")
    short, before = column("val_bpb_mean"), snapshot("out/runs/variant2-seed0")
    fit("out/runs/variant1-seed0", "--model.lr=0.01", "--trainer.max_steps=8")  # nor used, if the user grew them
    compare(*argv, "--trainer.max_steps=8")
    fit("fresh", "--model.lr=0.01", "--trainer.max_steps=8")
    assert float(column("val_bpb_mean")[0]) == metrics("fresh")[-1]["val_bpb"]
    assert snapshot("out/runs/variant2-seed0") == before
    assert "1 of 2 runs are already done" in compare(*argv, "--trainer.max_steps=4")
    assert column("val_bpb_mean") == short


@pytest.mark.slow
def test_a_cut_metrics_file_is_restored(compare):
    argv, file = ["tiny.yaml", "--vary=model.lr=0.01,0.01", "--seeds=1"], Path("out/runs/variant1-seed0/metrics.csv")
    compare(*argv)
    whole, scores = file.read_text(), column("val_bpb_mean")
    for damaged in (whole[:-9], whole[: whole.rindex("\n", 0, -1) + 1], "", whole.replace("\n4,", "\nx,")):
        file.write_text(damaged)
        compare(*argv)
        assert (file.read_text(), column("val_bpb_mean")) == (whole, scores)


@pytest.mark.slow
def test_runs_that_stop_early_stay_finished(compare):
    stopper = "{class_path: EarlyStopping, init_args: {monitor: val_loss, stopping_threshold: 100}}"
    argv = ["tiny.yaml", "--vary=model.lr=0.01,0.01", "--seeds=1", "--trainer.val_check_interval=null"]
    for _ in range(2):
        assert "stopped before max_steps" in compare(*argv, f"--trainer.callbacks=[{stopper}]")
        assert column("tokens") == ["384", "384"]
        Path("out/timings.json").write_text('{"a": {"b": "text"}}')
    compare(*argv, f"--trainer.callbacks=[{stopper.replace('100', '0')}]")  # the same run to `zoo fit`, but not here
    assert column("tokens") == ["1536", "1536"]


@pytest.mark.slow
def test_runs_under_other_rules_are_left_alone(compare):
    argv = ["tiny.yaml", "--vary=model.lr=0.01,0.02", "--seeds=1", "--trainer.max_steps=2"]
    released = shutil.copytree(ROOT / "tests/stored/2/run", "out/runs/variant1-seed0")
    Path(released, "comparison.json").write_text('{"trainer.max_steps": 2}')
    Path("out/timings.json").write_text('{"against 0123456789abcdef, in 1 rounds": {"0123456789abcdef": 0.01}}')
    before = snapshot(released)
    assert "are kept but not used" in compare(*argv)
    assert column("folder", "runs") == ["runs/variant1-seed0-2", "runs/variant2-seed0"] and snapshot(released) == before

    record = Path("out/runs/variant2-seed0/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"rules": [RULES - 1, RULES]}))
    assert "1 of 2 runs are already done" in compare(*argv)
    assert column("folder", "runs") == ["runs/variant1-seed0-2", "runs/variant2-seed0-2"]


@pytest.mark.slow
def test_pretrained_models_that_differ_in_one_late_weight_are_two_variants(compare, fit):
    fit("base", "--trainer.max_steps=2")
    net, tokenizer = zoo.load("base")
    export(net, tokenizer, "one")
    with torch.no_grad():
        net.embedding.weight[ord("t"), -1] += 5
    export(net, tokenizer, "other")
    argv = ["tiny.yaml", "--seeds=1", "--trainer.max_steps=2", "--vary"]
    assert "2 runs to train" in compare(*argv, "model.pretrained=one,other")
    scores = column("val_bpb_mean")
    assert scores[0] != scores[1]

    for old, new in (("one", "swap"), ("other", "one"), ("swap", "other")):
        Path(old).rename(new)
    assert "2 of 2 runs are already done" in compare(*argv, "model.pretrained=one,other")
    assert column("val_bpb_mean") == scores[::-1]


RECIPES = ["tiny.yaml", f"--plugin={ROOT}/examples/recipes.py", "--seeds=2", "--trainer.max_steps=2"]
SMOOTHED = """import zoo, torch.nn.functional as F
@zoo.register
class SmoothedPairs(zoo.Objective):
    def begin_step(self, step, total): self.smoothing = 0.1
    def forward(self, net, batch):
        pairs = zip(batch.tokens.unflatten(0, (2, -1)), batch.targets.unflatten(0, (2, -1)))
        options = {"reduction": "sum", "label_smoothing": self.smoothing}
        return {"train_loss": sum(F.cross_entropy(net(x).transpose(1, 2), y, **options) for x, y in pairs)}
"""


@pytest.mark.slow
def test_a_different_validation_loss_gets_no_verdict_unless_it_is_named(compare):
    objectives = "--vary=model.objective=NextToken,MultiTokenPrediction,Denoising,PerRow"
    output = compare(*RECIPES, objectives)
    assert column("verdict")[2:] == ["no verdict"] * 2 and column("difference")[2:] == ["", ""]
    assert column("difference")[1] and all(column("val_loss_mean"))  # PerRow logs no val_bpb
    assert "objective=Denoising and objective=NextToken validate different losses" in output
    assert "objective=MultiTokenPrediction and" not in output

    output = compare(*RECIPES, objectives, "--metric=val_loss")
    assert "8 of 8 runs are already done" in output and all(column("difference")[1:])
    assert Path("out/report.md").read_text().count("may mean nothing") == 2


@pytest.mark.slow
def test_an_objective_may_need_pairs_and_the_step(compare):
    """With a head of zeros, its loss starts out equal to the cross-entropy."""
    Path("smoothed.py").write_text(SMOOTHED)
    flags = ["--plugin=smoothed.py", "--model.net={init: zero, tie_head: false}", "--data.val_share=0.095"]
    output = compare(*RECIPES, "--vary=model.objective=NextToken,SmoothedPairs", *flags, "--seeds=1")
    assert "validate different losses" in output and column("flops")[0] == column("flops")[1]


@pytest.mark.slow
def test_variants_of_one_objective_get_a_verdict(compare):
    flags = ["--model.objective=PerRow", "--vary=model.optimizer=muon,ScheduleFreeSGD"]
    assert "different losses" not in compare(*RECIPES, *flags)
    assert column("ci_low")[1] and column("val_loss_mean")[0] != column("val_loss_mean")[1]


@pytest.mark.slow
def test_a_teacher_costs_its_forward_pass_alone(compare, fit):
    fit("teacher", "--trainer.max_steps=2")
    output = compare(*RECIPES, "--vary=model.objective=NextToken,{class_path: FadingTeacher, teacher: teacher}")
    alone, taught = results()
    assert (taught["parameters"], taught["active_parameters"]) == (alone["parameters"], alone["active_parameters"])
    assert int(taught["flops"]) == int(alone["flops"]) * 4 / 3
    assert taught["ci_low"] and "Frozen" not in output and "different losses" not in output


OWN = [f"--plugin={ROOT}/examples/own_module.py", "--model=own_module.Classifier", "--data=own_module.Majority"]
OWN += ["--data.n_examples=200", "--model.n_layers=1", "--trainer.max_epochs=3", "--trainer.precision=32-true"]


@pytest.mark.slow
def test_any_module_is_judged_by_a_logged_metric(compare, zoo_command):
    shared = [*OWN, "--data.n_examples=600"]
    argv = [*shared, "--vary=model.lr=1e-7,0.01"]
    error = compare(*argv, "--metric=val_acc", status=1)
    assert "does not log val_acc " in error and "val_accuracy, val_loss" in error and not Path("out/runs").exists()
    output = compare(*argv)
    assert column("verdict") == ["baseline", "better"] and float(column("difference")[1]) < 0
    assert column("settings")[1] == "model.lr: 1e-07 -> 0.01" and column("tokens") == column("flops") == ["", ""]
    assert "lower is better" in output and "FLOPs" not in output

    output = compare(*argv, "--metric=val_accuracy", "--maximize")
    assert "6 of 6 runs are already done" in output and "higher is better" in output
    low, high = map(float, column("val_accuracy_mean"))
    assert column("verdict")[1] == "better" and float(column("difference")[1]) == pytest.approx(high - low)
    assert 0 < float(column("ci_low")[1]) < high - low < float(column("ci_high")[1])
    zoo_command("fit", *shared, "--model.lr=0.01", "--seed_everything=2", "--trainer.default_root_dir=alone")
    assert_identical("alone", "out/runs/variant2-seed2")
    assert float(column("val_accuracy", "runs")[-1]) == metrics("alone")[-1]["val_accuracy"]

    compare(*argv, "--metric=val_accuracy")
    assert column("verdict")[1] == "worse"


@pytest.mark.slow
def test_any_module_with_an_lr_is_tuned(compare, zoo_command):
    compare(*OWN, "--vary=model.dropout=0.1,0.1", "--seeds=1", "--tune", "--metric=val_accuracy", "--maximize")
    *tried, final = results("runs")[: len(results("runs")) // 2]
    chosen = next(row for row in tried if row["rate_factor"] == final["rate_factor"])
    assert float(chosen["val_accuracy"]) == max(float(row["val_accuracy"]) for row in tried)
    zoo_command("fit", "--config=out/tuned/variant1.yaml", "--trainer.default_root_dir=again")
    assert_identical("again", f"out/{final['folder']}")


LINE = """import os, lightning, torch
class Line(lightning.LightningModule):
    def __init__(self, rate: float = 0.1):
        super().__init__()
        self.rate, self.layer = rate, torch.nn.Linear(1, 1)
        torch.nn.init.normal_(self.layer.weight, std=float(os.environ.get("STD", 1)))
    def train_dataloader(self): return torch.utils.data.DataLoader(torch.randn(8, 1), 4)
    def training_step(self, x):
        self.log("epochs", float(self.trainer.max_epochs))
        return (self.layer(x) - x).square().mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), self.rate)
"""


@pytest.fixture
def line(compare):
    Path("a_line.py").write_text(LINE)
    return partial(compare, "--plugin=a_line.py", "--model=a_line.Line", "--vary=model.rate=0.1,0.2", "--seeds=2")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ladder=2", "--ladder needs a LanguageModel"),
        ("--equal=flops", "--equal flops needs a LanguageModel"),
        ("--equal=tokens", "--equal tokens needs a TextData"),
        ("--tune", "model.lr, and this model has no such option"),
        ("--seeds=1", "does not log val_loss"),
    ],
)
def test_what_cannot_apply_to_a_module_is_refused(line, flag, message):
    assert message in line(flag, status=1) and not Path("out/runs").exists()


MIXED = """import lightning, torch
class Windows(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(x[:-1], x[1:]) for x in torch.randint(9, (8, 5))], 4)
    val_dataloader = train_dataloader
class Bigram(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(257, 257)
    def training_step(self, batch): return torch.nn.functional.cross_entropy(self.table(batch[0]).mT, batch[1])
    def validation_step(self, batch): self.log("val_loss", self.training_step(batch), batch_size=len(batch[0]))
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
"""


@pytest.mark.slow
def test_our_model_on_other_data_and_another_model_on_our_data(compare):
    Path("a_mix.py").write_text(MIXED)
    flags = ["--plugin=a_mix.py", "--seeds=1", "--trainer.max_steps=2"]
    net = "--model.net={vocab_size: 9, d_model: 16, n_heads: 2, context_length: 4}"
    compare(*flags, net, "--data=a_mix.Windows", "--vary=model.net.n_layers=1,2")
    assert all(column("val_loss_mean")) and column("difference")[1] and column("flops") == ["", ""]

    Path("bigram.yaml").write_text("model: a_mix.Bigram\ndata: {path: corpus.txt, seq_len: 16, global_batch_size: 4}")
    assert "gives no verdict" in compare("tiny.yaml", "bigram.yaml", *flags, "--equal=tokens")
    assert column("tokens") == ["256", "256"] and column("steps") == ["2", "4"] and column("flops")[1] == ""


def test_modules_need_the_same_validation_data(compare):
    assert "different validation data" in compare(*OWN, "--vary=data.n_examples=100,200", status=1)


@pytest.mark.slow
def test_other_starting_weights_are_trained_anew_on_every_seed(line, monkeypatch):
    line("--metric=train_loss")
    assert "4 of 4 runs are already done" in line("--metric=train_loss")
    monkeypatch.setenv("STD", "3")
    assert "4 runs to train" in line("--metric=train_loss")


@pytest.mark.slow
def test_a_callback_may_hold_what_the_seed_draws(line):
    callback = "class Noise(lightning.Callback):\n    def __init__(self): self.noise = torch.randn(3)\n"
    Path("a_noise.py").write_text(f"import lightning, torch\n{callback}")
    flags = ["--metric=train_loss", "--plugin=a_noise.py", "--trainer.callbacks+=a_noise.Noise"]
    line("--metric=train_loss")
    assert "4 runs to train" in line(*flags) and "4 of 4 runs are already done" in line(*flags)
    assert "does not log other at its last step. It logs: epochs" in line(*flags, "--metric=other", status=1)


def test_a_module_keeps_its_epochs_in_step_with_a_budget(line, monkeypatch):
    monkeypatch.setattr(timing, "_time", lambda variant: ([variant.identity.values["model.rate"]], ["epochs"]))
    line("--metric=epochs", "--trainer.max_epochs=4", "--equal=seconds")
    assert column("steps") == ["8", "4"] and column("epochs_mean") == ["4.0", "2.0"]


def test_a_module_with_loader_workers_trains_in_a_worker(zoo_command):
    Path("a_line.py").write_text(LINE.replace("1), 4)", "1), 4, num_workers=1, collate_fn=lambda xs: torch.stack(xs))"))
    flags = ["--model=a_line.Line", "--vary=model.rate=0.1,0.1", "--metric=train_loss", "--seeds=1", "--out=out"]
    assert "seed 0: train_loss" in zoo_command("compare", "--plugin=a_line.py", *flags)


def test_one_worker_for_each_gpu_or_core(monkeypatch):
    def variant(accelerator, flops=1e9):
        identity = RunIdentity({"trainer.accelerator": accelerator, "trainer.devices": 1})
        return [SimpleNamespace(identity=identity, cost=SimpleNamespace(flops_per_step=flops, parameters=1000))]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert choose_workers(variant("cuda"), None, n_runs=24) == Workers(2, 4, ("3", "5"))
    assert choose_workers(variant("cpu"), None, n_runs=24) == Workers(8, 1)
    assert choose_workers(variant("cpu"), None, n_runs=2) == choose_workers(variant("cpu"), 2, 24) == Workers(2, 4)
    assert choose_workers(variant("cpu", flops=1e13), None, n_runs=24) == Workers(1, 8)


@pytest.mark.slow
def test_equal_budgets_keep_a_whole_schedule(compare, step_takes):
    step_takes(lambda layers: layers)
    argv = ["tiny.yaml", "--vary=model.net.n_layers=2,4", "--seeds=1", "--trainer.max_steps=10"]
    compare(*argv, "--equal=flops")
    assert column("steps") == ["10", "6"] and column("cache_bytes_per_token") == ["256", "512"]
    assert float(column("flops")[1]) == pytest.approx(float(column("flops")[0]), rel=0.5 / 6)
    assert metrics("out/runs/variant2-seed0")[-1]["lr"] == pytest.approx(0.02 / (0.6 * 6))
    compare(*argv, "--equal=seconds")
    assert column("steps") == ["10", "5"] and column("tokens_per_second") == ["64", "32"]
    compare("tiny.yaml", "--vary=data.global_batch_size=8,16", *argv[2:], "--equal=tokens")
    assert column("tokens") == ["1280", "1280"]


@pytest.mark.slow
def test_a_budget_in_seconds_stands_when_the_machine_slows(compare, step_takes):
    step_takes(lambda layers: layers)
    argv = ["tiny.yaml", "--seeds=1", "--equal=seconds"]
    compare(*argv, "--vary=model.net.n_layers=1,2")
    step_takes(lambda layers: 3 * layers**2)
    assert "2 of 3 runs are already done" in compare(*argv, "--vary=model.net.n_layers=1,2,3")
    assert column("steps") == ["12", "6", "1"]


@pytest.mark.slow
def test_tuning_finds_the_same_verdict_from_rates_too_low_and_too_high(compare, fit):
    """A small copy of the first two variants in benchmarks/ablation."""
    Path("zero.yaml").write_text(Path("tiny.yaml").read_text().replace("net: {", "net: {tie_head: false, init: zero, "))
    scores = []
    for factor in (1 / 8, 8):
        rates = {"lr": 0.02 * factor, "muon_lr": 0.05 * factor, "embedding_lr": 0.12 * factor}
        flags = [f"--model.{name}={rate}" for name, rate in rates.items()]
        output = compare("tiny.yaml", "zero.yaml", *flags, "--trainer.max_steps=24", "--tune")
        assert column("verdict") == ["baseline", "better"] and "not tuned" not in output
        scores.append(column("val_bpb_mean"))
    assert scores[0] == scores[1] and Path("out/tuning.png").exists()

    runs = [row for row in results("runs") if row["variant"] == "zero"]
    tried = [row for row in runs if row["purpose"] == "tuning"]
    assert min(tried, key=lambda row: float(row["val_bpb"])) in tried[1:-1]
    assert not {row["seed"] for row in tried} & {row["seed"] for row in runs if row not in tried}
    fit("again", "--config=out/tuned/variant2.yaml", "--trainer.default_root_dir=again")
    assert_identical("again", f"out/{runs[len(tried)]['folder']}")


@pytest.mark.slow
def test_a_ladder_doubles_parameters_and_tokens(compare):
    output = compare("tiny.yaml", "--vary=model.net.d_ff=64,16", "--ladder=3", "--seeds=1", "--trainer.max_steps=4")
    baselines = results("ladder")[::2]
    for key in ("parameters", "tokens"):
        assert [int(row[key]) / int(baselines[0][key]) for row in baselines] == pytest.approx([1, 2, 4], rel=0.15)
    assert len(results()) == 2 and "The gain of d_ff=16" in output and Path("out/ladder.png").exists()
    assert all(column("compute_to_match", "ladder")[1::2])


def test_widths_inside_parts_grow_with_the_model():
    def net(d_model, d_expert, head_dim):
        block = {"mlp": {"d_expert": d_expert, "n_experts": 8}, "attn": {"head_dim": head_dim, "kv_rank": None}}
        return {"init_args": {"d_model": d_model, "n_heads": 2, "n_layers": 2, "blocks": [block]}}

    assert grown(net(64, 24, 16), 1.41) == net(96, 36, 24)


@pytest.mark.parametrize(("grow", "d_head"), [([], 32), (["heads"], 16)])
def test_a_users_widths_grow_with_the_heads_too_but_a_multiple_never_does(grow, d_head):
    block = {"d_ff_multiple": 1, "hidden_dim": 24, "d_head": 16}
    larger = grown({"init_args": {"d_model": 64, "n_heads": 4, "block": block}}, 2, grow)
    assert larger["init_args"]["block"] == {"d_ff_multiple": 1, "hidden_dim": 48, "d_head": d_head}


@pytest.mark.parametrize("preset", [name for name in presets() if name.startswith("tiny_")])
def test_heads_and_depth_grow_and_each_head_keeps_its_size(preset):
    net = with_vocabulary(describe_net(Settings(["--config", preset])), 257)
    larger = grown(net, 1.3, ["heads", "depth"])
    old, new = net["init_args"], larger["init_args"]
    assert new["n_heads"] / old["n_heads"] == new["d_model"] / old["d_model"] > 1
    assert new["n_layers"] == round(1.3 * old["n_layers"])
    sizes = [{getattr(part, "head_dim", 0) for part in skeleton(one).modules()} for one in (net, larger)]
    assert sizes[0] == sizes[1]


@pytest.mark.slow
def test_a_single_config_gets_its_sizes_and_a_forecast(compare):
    output = compare("tiny.yaml", "--ladder=4", "--grow=heads,depth", "--seeds=2", "--trainer.max_steps=5")
    rungs, (test,) = results("ladder"), results("forecast")
    assert [[int(row[key]) for row in rungs] for key in ("d_model", "n_heads", "n_layers")] == [
        [16, 24, 32, 40],
        [2, 3, 4, 5],
        [2, 3, 4, 5],
    ]
    assert (test["fitted_rungs"], test["measured"]) == ("3", rungs[-1]["val_bpb_mean"])
    assert float(test["ci_low"]) < float(test["predicted"]) < float(test["ci_high"])
    assert output.count("The corpus is too small for this ladder. From rung 4 on") == 2  # before training, and after
    assert "tiny is not extrapolated" in output and "n_layers" in output and Path("out/ladder.pdf").exists()


@pytest.mark.slow
def test_a_ladder_can_follow_one_setting_and_each_varied_setting_has_a_column(compare):
    flags = ["--model.net.d_model=8*size", "--trainer.max_steps=2*size^2", "--ladder=size=1,2", "--seeds=1"]
    output = compare("tiny.yaml", "--vary=model.net.block.mlp=MLP,SwiGLU", "--vary=model.lr=0.01", *flags)
    assert column("d_model", "ladder") == ["8", "8", "16", "16"] and column("steps", "ladder") == ["2", "2", "8", "8"]
    assert column("model.net.block.mlp") == ["MLP", "SwiGLU"] and column("model.lr", "runs") == ["0.01"] * 4
    assert "A forecast needs 4 rungs" in output and "too small" not in output
    latex = Path("out/results.tex").read_text()
    assert r"model.net.block.mlp & model.lr & rung & d\_model &" in latex and "SwiGLU & 0.01 & 2 & 16 &" in latex


@pytest.mark.slow
def test_a_ladder_tunes_its_first_rung_and_confirms_that_on_its_last(compare, zoo_command):
    output = compare("tiny.yaml", "--ladder=3", "--tune", "--seeds=1", "--trainer.max_steps=4")
    (factor,) = set(map(float, column("rate_factor", "ladder")))
    tried = [(row["variant"], float(row["rate_factor"])) for row in results("runs") if row["purpose"] == "tuning"]
    assert {name for name, _ in tried} == {"tiny", "tiny, rung 3"}
    assert {("tiny, rung 3", factor * times) for times in (0.5, 1, 2)} <= set(tried)
    assert re.search("tiny, rung 3 (confirms|does not confirm) its factor", output)
    model = yaml.safe_load(Path("out/tuned/variant1-rung2.yaml").read_text())["model"]
    assert [model[f"base_{name}"] for name in ("width", "batch_tokens", "run_tokens")] == [16, 128, 512]
    zoo_command("fit", "--config=out/tuned/variant1-rung2.yaml", "--trainer.default_root_dir=again")
    assert_identical("again", "out/runs/variant1-rung2-seed0")


@pytest.mark.slow
def test_a_ladder_adds_nothing_to_a_configs_own_rule_for_its_rates(compare, fit):
    compare("tiny.yaml", "--ladder=trainer.max_steps=2,4", "--model.base_width=8", "--seeds=1")
    fit("alone", "--model.base_width=8", "--trainer.max_steps=4")
    assert_identical("alone", "out/runs/variant1-rung2-seed0")


@pytest.mark.slow
def test_an_optimizer_with_no_rule_for_the_width_keeps_its_rates_on_a_ladder(compare):
    output = compare("tiny.yaml", "--ladder=2", "--model.optimizer=SGD", "--seeds=1", "--trainer.max_steps=2")
    assert "The rates of tiny do not follow the size" in output


@pytest.mark.slow
def test_a_users_optimizers_are_compared_and_equal_zoo_fit(compare, fit):
    for cls in (RowNormalisedMuon, Soap):
        zoo.register(cls)
    output = compare("tiny.yaml", "--vary=model.optimizer=muon,RowNormalisedMuon,Soap", "--seeds=1")
    assert len(set(column("val_bpb_mean"))) == 3 and "What differs from the baseline\n---" in output
    assert "active" not in output  # without experts, that column would repeat the parameters
    for number, name in ((2, "RowNormalisedMuon"), (3, "Soap")):
        fit(name, f"--model.optimizer={name}")
        assert_identical(name, f"out/runs/variant{number}-seed0")


@pytest.mark.slow
def test_a_users_optimizer_is_tuned_and_a_ladder_warns_of_a_long_warmup(compare):
    zoo.register(Soap)
    flags = ["--model.optimizer=Soap", "--trainer.max_steps=3", "--model.warmup_steps=2"]
    output = compare("tiny.yaml", "--ladder=2", "--tune", "--seeds=1", *flags)
    assert output.count("The warm-up of 2 steps fills over half") == 2  # before training, and in the report
    tuning = [row["val_bpb"] for row in results("runs") if row["purpose"] == "tuning"]
    assert len(set(tuning)) == len(tuning) >= 7 and "muon_lr" not in output


@pytest.mark.slow
def test_an_attention_that_muon_cannot_split_by_head_is_named(compare):
    @zoo.register
    class Whole(zoo.Attention):
        def __init__(self, d_model, n_heads):
            super().__init__()
            self.qkv = torch.nn.Linear(d_model, 3 * d_model)

        def forward(self, x, context):
            return zoo.attend(*self.qkv(x)[:, None].chunk(3, -1), context)[:, 0]

    flags = ["tiny.yaml", "--vary=model.net.block.attn=MultiHeadAttention,Whole", "--seeds=1", "--trainer.max_steps=1"]
    assert re.findall(r"(\w+) has no method matrix_pieces", compare(*flags)) == ["Whole"] * 2
    assert "matrix_pieces" not in compare(*flags, "--model.optimizer=adamw")


def test_text_stays_text_in_latex():
    write_latex(Path("table.tex"), [["a_b", "c"], [r"[x]\input{y} 5% --z", "-0.5 ± 1e-3"]])
    lines = Path("table.tex").read_text().splitlines()
    assert lines[1] == r"\begin{tabular}{lr}" and lines[3] == r"a\_b & c \\"
    assert lines[5] == r"{[}x]\textbackslash{}input\{y\} 5\% -{}-z & $-$0.5 $\pm$ 1e-3 \\"


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bad_rate_does_not_flatten_the_tuning_plot(sign, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "write_picture", lambda _, figure: figures.append(figure))
    variant = SimpleNamespace(name="a", doublings=0, rates=lambda doublings: {"model.lr": 2.0**doublings})
    search = RateSearch({-2: 2.1, -1: 2.02, 0: 2.0, 1: 500.0, 2: math.inf})
    parts = {"rungs": [[variant]], "ladders": [[variant]], "metric": Metric("loss", sign)}
    plots.tuning(SimpleNamespace(searches=lambda: [(variant, search)], **parts), Path("tuning.png"))
    low, high = sorted(sign * end for end in figures[0].axes[0].get_ylim())
    assert 1.9 < low < 2.0 and 2.1 < high < 2.3


@pytest.mark.slow
def test_runs_in_workers_equal_zoo_fit_and_an_edited_plugin_is_a_new_experiment(zoo_command, fit):
    argv = ["compare", "tiny.yaml", "--vary=model.net.block.mlp=MLP,Sloped", "--plugin=sloped.py", "--seeds=1"]
    argv += ["--model.net.dropout=0.1", "--workers=2", "--out=out"]
    Path("sloped.py").write_text(PLUGIN.format(1))
    assert "In Sloped, only matrix products" in zoo_command(*argv)
    assert float(column("difference")[1]) == 0 and Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    fit("alone", "--model.net.dropout=0.1")
    assert_identical("alone", "out/runs/variant1-seed0")

    Path("sloped.py").write_text(PLUGIN.format(2.5))
    assert "1 of 2 runs are already done" in zoo_command(*argv)
    assert float(column("difference")[1]) != 0


def test_a_config_that_is_edited_midway_is_not_mixed_in(compare, step_takes):
    def edit(*_):
        Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("32-true", "bf16-true"))
        return 1.0

    step_takes(edit)
    assert "trainer.precision changed while" in compare("tiny.yaml", "--vary=model.lr=0.01,0.02", status=1)


@pytest.mark.slow
def test_a_stopped_or_killed_comparison_leaves_no_worker_and_goes_on(corpus, zoo_command):
    argv = ["compare", "tiny.yaml", "--vary", "model.net.block.attn=MultiHeadAttention,GatedAttention", "--seeds=1"]
    argv += ["--plugin", f"{ROOT}/examples/gated_attention.py", "--out=out", "--workers=2"]
    process = start(*ZOO, *argv, "--trainer.max_steps=1000000", "--trainer.val_check_interval=1000000")
    files = [Path(f"out/runs/variant{number}-seed0/metrics.csv") for number in (1, 2)]
    wait_for(lambda: all(file.exists() and file.read_text().count("\n") > 1 for file in files), process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process, -signal.SIGKILL)  # which waits for all that hold its output
    time.sleep(0.5)
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)
    assert all((file.parent / "checkpoints" / "last.ckpt").exists() for file in files)

    Path("stop.py").write_text(STOP)
    argv += ["--plugin=stop.py", "--trainer.callbacks+=stop.Once", f"--trainer.callbacks.pid={os.getpid()}"]
    assert "The same command goes on" in zoo_command(*argv, "--trainer.max_steps=30", status=143)
    assert not Path("out/results.csv").exists()
    zoo_command(*argv, "--trainer.max_steps=30")
    assert column("tokens") == ["3840", "3840"] and len(list(Path("out/runs").iterdir())) == 4


STOP = """import os, pathlib, lightning
class Once(lightning.Callback):
    def __init__(self, pid: int): self.pid = pid
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 20 and not pathlib.Path("sent").exists():
            pathlib.Path("sent").touch(exist_ok=False)
            os.kill(self.pid, 15)
"""


def test_another_model_does_not_hide_the_other_differences():
    old = {"model.net": "GPT", "model.net.d_model": 8}
    new = {"model.net": "LoopedGPT", "model.net.d_model": 16, "model.net.n_loops": 2}
    assert differences(old, new) == ["model.net", "model.net.d_model"]
