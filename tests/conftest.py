import os
import random
import sys

# Before torch loads, and for the processes that tests start: more threads would only fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from tests.helpers import ROOT, TINY
from zoo import registry
from zoo.cli import main


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has a folder, a token cache, a seed and a registry of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests/base_install")]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    parts = dict(registry.PARTS)
    yield
    for name in registry.PARTS.keys() - parts.keys():
        module = registry.PARTS.pop(name).__module__
        if not module.startswith("tests."):
            sys.modules.pop(module, None)


@pytest.fixture
def corpus(tmp_path):
    """corpus.txt, about 6 kB of words, and tiny.yaml, which trains on it in a moment."""
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "dogs", "ran", "far", "café", "away.\n"]
    path = tmp_path / "corpus.txt"
    path.write_text(" ".join(random.Random(0).choices(words, k=1400)) + "\n", encoding="utf-8")
    (tmp_path / "tiny.yaml").write_text(TINY)
    return path


@pytest.fixture
def zoo_command(capsys):
    """Run a command in this process, require its exit status, and return what it printed."""

    def run(*argv, status=0):
        capsys.readouterr()
        actual = main([str(word) for word in argv])
        out, err = capsys.readouterr()
        assert actual == status, out + err
        return err if status else out

    return run


@pytest.fixture
def fit(zoo_command, corpus):
    return lambda folder, *argv, status=0: zoo_command(
        "fit", "--config", "tiny.yaml", "--trainer.default_root_dir", folder, *argv, status=status
    )
