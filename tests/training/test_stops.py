"""No way of ending a run loses its steps, or looks like success."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.helpers import ZOO, assert_identical, callback, finish, metrics, saved, start
from tests.training.test_distributed import launch


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_other_signals_save_too(fit, number):
    assert "Saved at step 3" in fit("run", *callback("Signal", after=3, number=int(number)), status=128 + number)
    assert signal.getsignal(number) is signal.SIG_DFL


def test_under_nohup_a_closed_terminal_changes_nothing(fit):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Finished" in fit("run", *callback("Signal", after=3, number=int(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_a_signal_in_a_validation_alone_is_no_success(fit, zoo_command):
    stop = callback("SignalInValidation")
    assert "SIGTERM" in fit("first", "--trainer.num_sanity_val_steps=-1", *stop, status=143)
    assert "Saved at step 4" in fit("run", *stop, status=143)
    assert "SIGTERM" in zoo_command("validate", "run", *stop, status=143)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["pipe", "terminal", "full"])
def test_output_that_can_no_longer_be_written_saves_and_stops(fit, monkeypatch, output):
    fit("whole")
    if output == "full":
        writer = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, writer = os.pipe() if output == "pipe" else os.openpty()
        os.close(reader)
    with Path("log").open("w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        lose = callback("LoseOutput", after=2, descriptor=writer)
        error = fit("run", *lose, status=129 if output == "terminal" else 141)
    assert "Saved at step 2" in error
    fit("run")
    assert_identical("whole", "run")


@pytest.mark.slow
def test_a_real_process_piped_into_head(corpus):
    flags = ["--config=tiny.yaml", "--trainer.default_root_dir=run", "--trainer.max_steps=100000"]
    process = subprocess.Popen([*ZOO, "fit", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    next(line for line in process.stdout if line.startswith("step"))
    process.stdout.close()
    assert process.wait(120) == 141
    assert process.stderr.read().endswith(f"Saved at step {saved('run')['global_step']}. The same command resumes.\n")


ONE_TASK = {
    "SLURM_NTASKS": "1",
    "SLURM_JOB_NAME": "zoo",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["zoo", "torchrun"])
def test_two_devices_in_a_slurm_job_of_one_task(corpus, launcher):
    flags = ["--trainer.devices=2", *callback("Draws"), *callback("Signal", after=3)]
    if launcher == "zoo":
        assert finish(launch("run", *flags, **ONE_TASK), 143).count("Saved at step 3") == 1
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = ["--nproc-per-node=2", "-m", "zoo", "fit", "--config=tiny.yaml", *flags[:2]]
        assert "Finished" in finish(start(*torchrun, *command, env=os.environ | ONE_TASK))
    assert Path("draws1.txt").exists()


def test_a_job_with_other_tasks_than_devices_is_refused(fit, monkeypatch):
    for name, value in (ONE_TASK | {"SLURM_NTASKS": "4"}).items():
        monkeypatch.setenv(name, value)
    assert "--ntasks-per-node" in fit("run", "--trainer.devices=2", status=1)
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    assert "has 4 processes" in fit("run", "--trainer.devices=2", status=1)


def test_tensorboard_stays_in_one_version_with_no_step_twice(fit):
    logger = ["--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=tb"]
    fit("run", *logger, *callback("Crash", after=7), status=1)
    fit("run", *logger)
    [version] = Path("tb/lightning_logs").iterdir()
    steps = [event.step + 1 for event in EventAccumulator(str(version)).Reload().Scalars("train_loss")]
    assert steps == [row["step"] for row in metrics("run")]


@pytest.mark.parametrize(
    "place", ["{save_dir: run, name: '', version: ''}", "{save_dir: run}", "{save_dir: ., name: '', version: run}"]
)
def test_a_csv_logger_keeps_off_the_runs_own_file(fit, place):
    logger = f"--trainer.logger={{class_path: CSVLogger, init_args: {place}}}"
    fit("run", logger, *callback("Signal", after=5), status=143)
    fit("run", logger)
    assert len(metrics("run")) == 6 and list(Path("run/lightning_logs").glob("*/metrics.csv"))


def test_running_out_of_memory_gives_a_message(fit, monkeypatch):
    monkeypatch.setattr(zoo.NextToken, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "micro_batch_size" in fit("run", status=1)
