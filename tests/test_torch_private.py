"""A private name of torch that is missing costs a fast path, and nothing else."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import zoo
from tests.helpers import ROOT, finish, metrics, start
from zoo.torch_private import foreach, torch_has

# torch needs its own private names, so only zoo's modules get a torch without them.
WITHOUT_PRIVATE_NAMES = """
import builtins, types, torch

def is_private(name):
    return name.startswith("_") and not name.startswith("__")

class Public:
    def __init__(self, module):
        self.__module = module

    def __getattr__(self, name):
        if is_private(name):
            raise AttributeError(f"{name} is private")
        value = getattr(self.__module, name)
        return Public(value) if isinstance(value, types.ModuleType) else value

def public_import(name, globals=None, locals=None, fromlist=(), level=0, real_import=builtins.__import__):
    importer, parts = (globals or {}).get("__name__", ""), name.split(".")
    if importer.split(".")[0] != "zoo" or parts[0] != "torch" or fromlist == []:  # torch's C++ passes a list
        return real_import(name, globals, locals, fromlist, level)
    if any(map(is_private, [*parts, *(fromlist or ())])):
        raise ImportError(f"{importer} imports a private name from {name}")
    return Public(real_import(name, globals, locals, fromlist, level))

builtins.__import__ = public_import
"""
SESSION = """
import sys, zoo
from zoo.cli import main

assert main(["fit", "--config=tiny.yaml", "--trainer.default_root_dir=public", *sys.argv[1:]]) == 0
assert main(["generate", "public", "--prompt=a", "--max_new_tokens=3", "--compile", "--device=cpu"]) == 0
with zoo.defer_weights():
    torch.save(zoo.load("sharded/run")[0].state_dict(), "weights.pt")
torch.save(zoo.load("sharded/run", dtype="int8")[0](torch.arange(8)[None]), "logits.pt")
"""
LONG_WINDOWS = ["--model.net.context_length=520", "--data.global_batch_size=1", "--trainer.max_steps=3"]
LONG_WINDOWS += ["--model.net.block.attn=GroupedQueryAttention", "--model.net.block.attn.window=8"]


@pytest.mark.slow
def test_zoo_gives_the_same_numbers_without_any_of_them(fit):
    shutil.copytree(ROOT / "tests/stored/3-sharded", "sharded")
    Path("session.py").write_text(WITHOUT_PRIVATE_NAMES + SESSION)
    output = finish(start(sys.executable, "session.py", *LONG_WINDOWS))
    assert "Decoding without compilation" in output and "cannot defer weights" in output

    fit("usual", *LONG_WINDOWS)
    for name in ("train_loss", "grad_norm", "val_loss"):
        assert metrics("public")[-1][name] == pytest.approx(metrics("usual")[-1][name], rel=1e-3)
    torch.testing.assert_close(torch.load("weights.pt"), zoo.load("sharded/run")[0].state_dict())
    rounded, _ = zoo.load("sharded/run", dtype="int8")
    torch.testing.assert_close(torch.load("logits.pt"), rounded(torch.arange(8)[None]))


def test_this_torch_has_every_name_that_a_fast_path_asks_for():
    """Otherwise a new torch, or a misspelt name, would make zoo slower unnoticed."""
    kernels = zoo.kernels
    assert zoo.deferred._CAN_DEFER and kernels.int8._CAN_WRAP and kernels.tiles.HAS_FLASH
    assert kernels.tracing._HAS_EXPORT_FLAG and kernels.tracing.eager_on_cpu(torch.ones(1))
    assert torch_has("_dynamo.config.optimize_ddp", "_dynamo.eval_frame._stance", "_disable_dynamo")
    assert torch_has("_C._dynamo.eval_frame._set_lru_cache", "_C._get_mkldnn_enabled", "_C._set_mkldnn_enabled")
    assert not torch_has("_C._is_tracing", "ops.aten._no_such_operator")


def test_foreach_does_the_same_in_a_loop(monkeypatch):
    starts, ends = list(torch.randn(3, 4)), list(torch.randn(3, 4))
    expected = [one.lerp(end, 0.25) for one, end in zip(starts, ends, strict=True)]
    monkeypatch.delattr(torch, "_foreach_lerp_")
    foreach("lerp_", starts, ends, 0.25)
    torch.testing.assert_close(starts, expected)
