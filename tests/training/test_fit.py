import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.helpers import ZOO, assert_identical, assert_same_curve, callback, finish, losses, metrics, saved, start
from zoo.training import trainer
from zoo.training.validation import ValidationMetrics


def scores(output):
    return [float(number) for number in re.search(r"val_loss (.+), val_perplexity (.+), val_bpb (.+)", output).groups()]


@pytest.mark.slow
def test_a_run_learns_and_leaves_its_folder(fit):
    output = fit("run", "--trainer.max_steps=62", "--model.lr=0.03")
    rows = metrics("run")
    assert re.fullmatch(
        r"GPT, [\d,]+ parameters \| corpus.txt, [\d,]+ \+ \d+ tokens \| cpu, fp32", output.splitlines()[0]
    )
    assert "Sample:" in output and "zoo generate run --prompt" in output and "\r" not in output
    assert [row["step"] for row in rows] == list(range(2, 63, 2))
    assert [row["step"] for row in rows if "val_loss" in row] == [*range(4, 61, 4), 62]
    assert rows[-1]["val_loss"] < 2 < rows[0]["train_loss"] and rows[-1]["tokens"] == 62 * 8 * 16
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    best = min((row for row in rows if "val_loss" in row), key=lambda row: row["val_loss"])
    assert (saved("run")["global_step"], saved("run", "best")["global_step"]) == (62, best["step"])


@pytest.mark.slow
def test_validation_is_exact_over_the_last_tenth(fit, zoo_command, corpus):
    fit("run", "--model.lr=0.03")
    net, data = zoo.load("run")[0], corpus.read_bytes()
    tokens = torch.tensor(list(data[int(0.9 * len(data)) :]))
    windows = [tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16)]
    assert len(windows[-1]) < 17
    nats = sum(torch.nn.functional.cross_entropy(net(w[None, :-1])[0], w[1:], reduction="sum").item() for w in windows)
    loss = nats / (len(tokens) - 1)
    wanted = [loss, math.exp(loss), loss / math.log(2)]
    assert [metrics("run")[-1][name] for name in ("val_loss", "val_perplexity", "val_bpb")] == pytest.approx(
        wanted, 1e-5
    )
    for argv in (["run"], ["run", "--data.micro_batch_size=3"], ["--ckpt_path", "run/checkpoints/last.ckpt"]):
        assert scores(zoo_command("validate", *argv)) == pytest.approx(wanted, rel=1e-3)


def test_bits_per_byte_count_bytes_under_a_bpe(fit, corpus):
    fit("run", "--data.tokenizer=bpe", "--data.vocab_size=290", "--model.net.vocab_size=320")
    net, tokenizer = zoo.load("run")
    text, last = corpus.read_bytes()[int(0.9 * len(corpus.read_bytes())) :], metrics("run")[-1]
    n_tokens = len(tokenizer.encode(text.decode()))
    assert last["val_bpb"] == pytest.approx(last["val_loss"] * n_tokens / len(text) / math.log(2))
    assert net.vocab_size == 320 and max(zoo.generate(net, [[]], 200, temperature=50.0)[0]) < 290


def test_the_score_stays_exact_over_many_batches():
    score = ValidationMetrics()
    score.update({"val_loss": torch.tensor(2.0**26)}, {}, torch.tensor(2**25))
    for _ in range(2000):
        score.update({"val_loss": torch.tensor(3.0)}, {}, torch.tensor(1))
    assert score.sums.sum().item() == pytest.approx(2**26 + 6000, abs=8)


def test_the_micro_batch_does_not_change_the_curve(fit):
    fit("whole", "--model.optimizer=adamw")
    for size in (1, 4):
        fit(f"micro{size}", "--model.optimizer=adamw", f"--data.micro_batch_size={size}")
        assert_same_curve("whole", f"micro{size}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag",
    [
        "--seed_everything=1",
        "--model.optimizer=adamw",
        "--model.muon_lr=0.1",
        "--model.embedding_lr=0.1",
        "--model.weight_decay=0.5",
        "--model.decay_share=0.2",
        "--model.net.dropout=0.2",
        "--trainer.gradient_clip_val=0",
        "--trainer.gradient_clip_algorithm=value",
        "--trainer.precision=bf16-mixed",
        "--data.seq_len=8",
        "--data.mask_documents=true",
    ],
)
def test_a_setting_takes_effect(fit, corpus, flag):
    Path("rows.jsonl").write_text("".join(f'{{"text": "{line}"}}\n' for line in corpus.read_text().splitlines()))
    fit("base", "--data.path=rows.jsonl")
    fit("changed", "--data.path=rows.jsonl", flag)
    assert losses("base") != losses("changed")


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "fp32")])
def test_precision_follows_the_hardware_and_the_config_stays_portable(fit, monkeypatch, native, precision):
    monkeypatch.setattr(trainer, "native_bf16", lambda device: native)
    assert fit("run", "--trainer.precision=null").splitlines()[0].endswith(precision)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["precision"] is None


def test_config_yaml_repeats_the_run(fit, zoo_command):
    fit("run", "--model.net.block.mlp=SwiGLU", "--model.net.dropout=0.1", "--seed_everything=7")
    zoo_command("fit", "--config=run/config.yaml", "--trainer.default_root_dir=again")
    assert_identical("run", "again")


@pytest.mark.slow
def test_fine_tuning_starts_from_the_source(fit, zoo_command):
    fit("source", "--data.tokenizer=bpe", "--data.vocab_size=280")
    zoo_command("export", "source", "exported")
    for source in ("source", "exported"):
        tune = ["fit", "--config=finetune.yaml", f"--model.pretrained={source}", "--data.path=corpus.txt"]
        tune += ["--data.seq_len=16", "--trainer.max_steps=6", "--trainer.precision=32-true", "--model.lr=0.01"]
        zoo_command(*tune, "--model.net.dropout=0.1", f"--trainer.default_root_dir={source}-tuned")
        before, *_, after = metrics(f"{source}-tuned")
        assert before["step"] == 0 and after["val_loss"] < before["val_loss"]
        assert before["val_loss"] == pytest.approx(metrics("source")[-1]["val_loss"], abs=1e-5)
        assert zoo.load(f"{source}-tuned")[1].vocab_size == 280
    assert "already finished" in zoo_command("fit", "--config=exported-tuned/config.yaml")
    assert "finished" in zoo_command("fit", "--ckpt_path=exported-tuned/checkpoints/last.ckpt").lower()
    assert "model.net.n_heads" in zoo_command(*tune, "--model.net.n_heads=4", status=1)
    assert "own tokenizer" in zoo_command(*tune, "--data.tokenizer=bytes", status=1)


def test_tensorboard_goes_beside_metrics_csv_and_on_after_a_resume(fit):
    logger = ["--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=tb", "--trainer.logger.version=v"]
    fit("run", *logger, "--data.micro_batch_size=4", *callback("Signal", after=10), status=143)
    fit("run", *logger)
    events = EventAccumulator("tb/lightning_logs/v").Reload()
    for name in ("train_loss", "val_bpb", "tokens_per_second"):
        rows = [row for row in metrics("run") if name in row]
        assert [event.step + 1 for event in events.Scalars(name)] == [row["step"] for row in rows]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([row[name] for row in rows])


def test_lightnings_callbacks_work(fit):
    stopper = "{class_path: EarlyStopping, init_args: {monitor: val_loss, patience: 1, min_delta: 9}}"
    saver = "{class_path: ModelCheckpoint, init_args: {dirpath: mine, monitor: val_bpb}}"
    output = fit("run", f"--trainer.callbacks=[{stopper}, {saver}]")
    assert "Stopped early at step 8" in output
    torch.testing.assert_close(zoo.load(next(Path("mine").iterdir()))[0].state_dict(), zoo.load("run")[0].state_dict())


def test_fast_dev_run_keeps_nothing(fit):
    assert "Finished at step 2" in fit("run", "--trainer.fast_dev_run=2", "--data.micro_batch_size=2")
    assert not Path("run").exists()


def test_max_time_stops_between_steps_and_the_next_command_goes_on(fit):
    for step in (1, 2):
        fit("run", "--trainer.max_time={microseconds: 1}", "--data.micro_batch_size=2")
        assert saved("run")["global_step"] == step


@pytest.mark.slow
def test_epochs_are_counted_in_steps(fit, corpus):
    per_epoch = (int(0.9 * len(corpus.read_bytes())) - 1) // 16 / 8
    fit("run", "--trainer.max_steps=-1", "--trainer.max_epochs=2", "--trainer.val_check_interval=0.5")
    steps = [row["step"] for row in metrics("run") if "val_loss" in row]
    assert (steps[0], steps[-1]) == (math.ceil(per_epoch / 2), math.ceil(2 * per_epoch))
    fit("few", "--trainer.overfit_batches=1", "--trainer.max_epochs=3")
    assert saved("few")["global_step"] == 3


def test_training_without_validation_or_checkpoints(fit):
    output = fit("run", "--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false")
    assert "Finished at step 12." in output and not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_compiling_changes_neither_the_names_nor_the_curve(fit, monkeypatch):
    compiled, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda call: compiled.append(call) or real(call, backend="aot_eager"))
    for name, flags in (("plain", []), ("compiled", ["--model.compile=true"])):
        fit(name, "--model.optimizer=adamw", "--model.net.positions=RotaryPositions", *flags)
    assert len(compiled) == 3 and saved("plain")["state_dict"].keys() == saved("compiled")["state_dict"].keys()
    assert_same_curve("plain", "compiled")


def test_a_checkpoint_callback_keeps_off_the_runs_own_files_and_can_monitor_the_training_loss(fit):
    saver = "{class_path: ModelCheckpoint, init_args: {save_last: true, save_weights_only: true, monitor: train_loss}}"
    fit("run", f"--trainer.callbacks=[{saver}]", "--trainer.log_every_n_steps=50")
    assert Path("run/checkpoints/callback/last.ckpt").exists() and "optimizer_states" in saved("run", "previous")


@pytest.mark.slow
def test_a_profiler_reports(corpus):
    assert "Profiler Report" in finish(start(*ZOO, "fit", "--config=tiny.yaml", "--trainer.profiler=simple"))


def test_a_run_on_its_own_directory_does_not_read_itself(zoo_command, corpus, monkeypatch):
    Path("n[1]").mkdir()
    corpus.rename("n[1]/corpus.txt")
    monkeypatch.chdir("n[1]")
    for _ in range(2):
        output = zoo_command("fit", "--config=../tiny.yaml", "--data.path=*", "--trainer.default_root_dir=run")
    assert "already finished" in output and "val_loss" in zoo_command("validate", "run")
