"""Machines that these tests do not run on: several GPUs in a notebook, Windows, and MPS out of memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

import zoo
from tests.helpers import ROOT, finish, start
from zoo import hardware
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.training import LanguageModel, TextData, fit
from zoo.training.messages import short_errors


class ReachedTheFork(Exception):
    pass


@pytest.fixture
def two_gpus(monkeypatch):
    """This process sees two cards, and fails if it starts CUDA. Another process can ask for their properties."""
    run, printed = subprocess.run, []

    def run_with_a_card(command, **options):
        if command[0] != sys.executable:
            return run(command, **options)
        with monkeypatch.context() as child:
            child.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(name="A 100", major=8))
            exec(command[-1], {"print": lambda *words: printed.append(" ".join(map(str, words)))})
        return SimpleNamespace(returncode=0, stdout=printed[-1])

    def fork(*args, **kwargs):
        raise ReachedTheFork

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    monkeypatch.setattr(subprocess, "run", run_with_a_card)
    monkeypatch.setattr(_MultiProcessingLauncher, "launch", fork)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"})
    yield {"accelerator": "cuda", "devices": 2, "strategy": "ddp_notebook", "max_steps": 1}
    hardware._ask_in_another_process.cache_clear()


def test_cuda_is_not_started_before_the_ranks_are_forked(two_gpus, corpus, capsys):
    with pytest.raises(ReachedTheFork):
        fit(LanguageModel(zoo.GPT(257, 16, 2, 1, 8)), TextData(corpus), **two_gpus)
    assert "2 x cuda (A 100), DDP, bf16-mixed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_card_that_cannot_be_asked_is_a_short_error():
    with pytest.raises(ZooError, match=r"GPU 1 cannot be used: .*(CUDA|NVIDIA)"):
        hardware._ask_in_another_process(1)


@pytest.mark.slow
def test_the_checks_take_no_backward_pass_in_the_process_that_forks(corpus):
    """On a machine with a GPU, that would make every backward pass of the ranks raise."""
    script = f"""
import sys
sys.ps1 = ">>> "  # how Lightning knows a notebook, when it is imported
import torch, zoo
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from zoo.training import *
_setup_privateuseone_for_python_backend()  # autograd treats any device as it does a GPU

@zoo.register
class Gain(zoo.Norm):
    def __init__(self, d_model: int):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(d_model))

    def forward(self, x):
        return x * self.weight

net = zoo.GPT(257, 16, 2, 1, 8, norm=Gain)
fit(LanguageModel(net), TextData({str(corpus)!r}), max_steps=2, devices=2, accelerator="cpu")
"""
    Path("cell.py").write_text(script)
    assert "Finished at step 2" in finish(start(sys.executable, "cell.py"))


def test_compiling_on_a_gpu_without_triton_is_refused(two_gpus, corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ZooError, match="install Triton"):
        fit(LanguageModel(zoo.GPT(257, 16, 2, 1, 8), compile=True), TextData(corpus), **two_gpus)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_windows", [False, True])
def test_windows_keeps_no_checkpoint_mapped(monkeypatch, tmp_path, is_windows):
    path = Path(shutil.copy(ROOT / "tests/stored/3/run/checkpoints/last.ckpt", tmp_path))
    monkeypatch.setattr(checkpoint, "_CAN_REPLACE_MAPPED_FILES", not is_windows)
    saved = checkpoint.read(path)
    assert saved["state_dict"] and (str(path) in Path("/proc/self/maps").read_text()) != is_windows


def test_mps_out_of_memory_gets_the_same_advice():
    with pytest.raises(ZooError, match="micro_batch_size"), short_errors():
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 0.2 GiB)")
