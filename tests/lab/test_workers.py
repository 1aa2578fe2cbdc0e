import os
import signal
import time
from pathlib import Path

import pytest
import torch

from zoo.errors import ZooError
from zoo.lab.workers import Workers

SEEN = []


def disturb(job):
    SEEN.append(job)
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    return SEEN, dtype, torch.get_num_threads(), os.environ.get("CUDA_VISIBLE_DEVICES"), Path.cwd()


def fail_or_wait(job):
    if job == "waits":
        signal.signal(signal.SIGTERM, lambda *_: Path("saved").touch())
        Path("started").touch()
    while not Path("saved" if job == "waits" else "started").exists():
        time.sleep(0.01)
    if job == "crashes":
        signal.raise_signal(signal.SIGKILL)
    return {}[job] if job == "raises" else None


@pytest.fixture(autouse=True)
def server(zoo_command):
    zoo_command("compare", "--out=out", status=1)  # starts it with the imports that the other tests need


def test_each_job_starts_clean_with_its_own_threads_and_gpu():
    results = Workers(2, threads=3, gpus=("5", "7")).map(disturb, ["a", "b", "c"])
    assert [result[:3] for result in results] == [([job], torch.float32, 3) for job in "abc"]
    assert [result[3:] for result in results[:2]] == [("5", Path.cwd()), ("7", Path.cwd())]


@pytest.mark.parametrize(("job", "message"), [("crashes", "its worker was killed by SIGKILL"), ("raises", "KeyError")])
def test_a_failure_is_named_and_the_others_get_to_save(job, message):
    with pytest.raises(ZooError, match=f"(?s)^{job}: .*{message}"):
        Workers(2, threads=1).map(fail_or_wait, ["waits", job, "never starts"])
    assert Path("saved").exists()
