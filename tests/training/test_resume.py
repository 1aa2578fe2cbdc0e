import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.helpers import assert_identical, assert_same_curve, callback, metrics, saved, snapshot

# Dropout, accumulation and Muon, with an epoch of about 4 steps and rows that do not line up with saves.
HARD = ["--model.net.dropout=0.1", "--data.micro_batch_size=4", "--data.val_share=0.9", "--save_every_steps=3"]


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 2, 7, 8, 9, 22])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_at_the_next_step_and_the_run_ends_the_same(fit, after, number, status):
    fit("whole", *HARD)
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    step = (after + 1) // 2
    assert f"Saved at step {step}" in fit(
        "run", *HARD, *callback("Signal", after=after, number=int(number)), status=status
    )
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    assert f"Resuming at step {step} of 12" in fit("run", *HARD)
    assert_identical("whole", "run")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("crashes", [[1], [5, 7], [12, 5, 9], [24]])
def test_a_crash_loses_and_doubles_no_row(fit, crashes, precision):
    flags = [*HARD, f"--trainer.precision={precision}"]
    fit("whole", *flags)
    for after in crashes:
        fit("run", *flags, *callback("Crash", after=after), status=1)
    fit("run", *flags)
    assert_identical("whole", "run")


def test_saves_come_by_time(fit):
    fit("run", "--save_every_minutes=1e-9", *callback("Crash", after=3), status=1)
    assert saved("run")["global_step"] == 2


def test_a_finished_run_is_left_as_it_is(fit):
    first, before = fit("run"), snapshot("run")
    again = fit("run")
    assert snapshot("run") == before
    assert all(text in again for text in ("already finished", "--trainer.max_steps 24", "afresh"))
    assert first.split("at step 12")[1].split("Run folder")[0] in again


def test_a_run_can_grow_but_not_shrink(fit):
    fit("run")
    assert "grows from 12 to 16 steps; its schedule is recomputed" in fit("run", "--trainer.max_steps=16")
    assert [row["step"] for row in metrics("run")] == list(range(2, 17, 2))
    assert metrics("run")[-2]["lr"] > metrics("run")[-3]["lr"]
    assert "trainer.max_steps: 16 there, 12 here" in fit("run", status=1)


@pytest.mark.slow
def test_micro_batch_precision_and_logging_may_change(fit):
    fit("whole", "--model.optimizer=adamw")
    fit("run", "--model.optimizer=adamw", "--data.micro_batch_size=2", *callback("Signal", after=18), status=143)
    shutil.copytree("run", "other")
    fit("run", "--model.optimizer=adamw", "--model.net.activation_checkpointing=true")
    assert_same_curve("whole", "run")
    flags = ["--trainer.precision=bf16-mixed", "--trainer.log_every_n_steps=5", "--trainer.val_check_interval=7"]
    fit("other", "--model.optimizer=adamw", *flags)
    assert [row["step"] for row in metrics("other")] == [2, 4, 7, 10, 12]


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--model.lr=0.01", "model.lr: 0.003 there, 0.01 here"),
        ("--model.net.block.mlp=SwiGLU", "model.net.block.mlp: MLP there, SwiGLU here"),
        ("--seed_everything=1", "seed_everything: 0 there, 1 here"),
        ("--data.global_batch_size=4", "data.global_batch_size"),
        ("--data.tokenizer=bpe", "data.tokenizer"),
        ("--trainer.gradient_clip_val=2", "trainer.gradient_clip_val"),
    ],
)
def test_another_experiment_is_refused_in_a_named_folder(fit, flag, named):
    fit("run", "--trainer.max_steps=1")
    before = snapshot("run")
    assert named in fit("run", flag, status=1)
    assert named in fit("run", flag, "--ckpt_path=run/checkpoints/last.ckpt", status=1)
    assert snapshot("run") == before


def test_a_changed_corpus_is_noticed_and_a_moved_one_is_not(fit, corpus):
    fit("run", *callback("Signal", after=2), status=143)
    shutil.copy(corpus, "moved.txt")
    corpus.write_bytes(corpus.read_bytes().replace(b"cat", b"cow", 1))
    assert "data.path (its text)" in fit("run", status=1)
    assert "Resuming at step 2" in fit("run", "--data.path=moved.txt")


@pytest.mark.slow
def test_each_experiment_gets_its_own_default_folder(zoo_command, corpus):
    def run(*flags):
        return zoo_command("fit", "--config=tiny.yaml", *flags), len(list(Path("runs").iterdir()))

    assert [run(*flags)[1] for flags in ([], [], ["--model.lr=0.01"], ["--trainer.max_steps=3"])] == [1, 1, 2, 3]
    assert "already finished at step 3" in run("--trainer.max_steps=3")[0]
    assert run("--trainer.max_steps=14", "--data.micro_batch_size=2")[1] == 3
    corpus.write_text(corpus.read_text() + "more\n")
    output, count = run()
    assert "The text differs" in output and count == 4


@pytest.mark.slow
def test_ckpt_path(fit, zoo_command):
    fit("whole", *HARD)
    fit("run", *HARD, *callback("Signal", after=4), status=143)
    shutil.copy("run/checkpoints/last.ckpt", "early.ckpt")
    fit("branch", *HARD, "--ckpt_path=early.ckpt")
    assert "early.ckpt at step" in fit("branch", *HARD, "--ckpt_path=early.ckpt")
    assert "is at or past early.ckpt" in fit("whole", *HARD, "--ckpt_path=early.ckpt")
    zoo_command(
        "fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.accelerator=cpu"
    )  # it needs no config, and keeps its folder
    for folder in ("branch", "run"):
        assert_identical("whole", folder)
    assert "has no checkpoint" in fit("new", "--ckpt_path=last", status=1)
    assert "No such file" in fit("new", "--ckpt_path=missing.ckpt", status=1)


def test_a_checkpoint_cannot_name_code_to_import(fit, zoo_command):
    fit("run", *callback("Signal", after=2), status=143)
    doctored = saved("run")
    doctored["run"]["config"] |= {"plugin": ["nonsense"]}
    doctored["run"]["config"]["trainer"]["callbacks"] = {"class_path": "tests.helpers.Crash", "init_args": {"after": 1}}
    torch.save(doctored, "doctored.ckpt")
    assert "Finished" in zoo_command("fit", "--ckpt_path=doctored.ckpt")


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(fit):
    fit("whole", *HARD)
    fit("run", *HARD, *callback("Signal", after=14), status=143)
    last = Path("run/checkpoints/last.ckpt")
    last.write_bytes(last.read_bytes()[:5000])
    fit("run", *HARD, *callback("Signal", after=2), status=143)
    assert saved("run", "previous")["global_step"] == 6  # the damaged file did not take its place
    last.write_bytes(b"")
    assert "last.ckpt: damaged, so the run goes back to previous.ckpt" in fit("run", *HARD)
    assert_identical("whole", "run")


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"x"), Path.unlink])
def test_with_no_usable_checkpoint_the_run_stops(fit, harm):
    fit("run", *callback("Signal", after=9), status=143)
    for path in Path("run/checkpoints").iterdir():
        harm(path)
    before = snapshot("run")
    assert "no usable checkpoint" in fit("run", status=1) and snapshot("run") == before


def test_a_failed_save_stops_the_run_and_is_reported(fit, monkeypatch):
    fit("run", *callback("Signal", after=2), status=143)

    def denied(*args):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", denied)
        assert "Could not write run/checkpoints/best.ckpt: Permission denied" in fit("run", status=1)
    assert "Resuming at step 2" in fit("run")


def test_a_folder_in_use_or_with_foreign_files_is_refused(fit):
    with FileLock("run/.lock"):
        assert "Another run is using run" in fit("run", status=1)
    Path("config.yaml").write_text("mine")
    assert "would overwrite its config.yaml" in fit(".", status=1)


@pytest.mark.parametrize("step", [5, 8, 12])
def test_a_non_finite_gradient_stops_the_run_before_a_save(fit, step):
    assert f"non-finite gradient at step {step}" in fit("run", *callback("Poison", step=step), status=3)
    assert saved("run")["global_step"] == (step - 1) // 4 * 4
    assert all(weight.isfinite().all() for weight in saved("run")["state_dict"].values())


def test_a_non_finite_loss_stops_the_run(fit):
    assert "non-finite loss at step 2" in fit("run", "--model.lr=1e30", status=3)
    assert not Path("run/checkpoints").exists()


def test_an_overflow_that_the_scaler_skips_does_not_count(corpus):
    from lightning.pytorch.plugins import MixedPrecision

    import zoo
    from tests.helpers import Poison
    from zoo.training import LanguageModel, TextData, fit

    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    options = {"max_steps": 4, "accelerator": "cpu", "plugins": scaled, "callbacks": Poison(2)}
    last = saved(fit(LanguageModel(zoo.GPT(257, 16, 2, 1, 8)), TextData(corpus), **options))
    assert last["global_step"] == 4 and last["MixedPrecision"]["scale"] == 32.0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--trainer.limit_train_batches=2"], ["--model.pretrained=base"]])
def test_config_yaml_goes_on_with_a_run_that_a_checkpoint_resumed(fit, zoo_command, flags):
    fit("base", "--data.tokenizer=bpe")
    fit("run", *flags)
    shutil.rmtree("base")
    zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_steps=13")
    assert "Resuming at step 13" in zoo_command("fit", "--config=run/config.yaml", "--trainer.max_steps=14")
