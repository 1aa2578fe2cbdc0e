"""The hub's client against a small hub on loopback."""

import hashlib
import io
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load

import zoo
from tests.helpers import saved
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer
from zoo.hub import fetch
from zoo.io.export import export

MODEL, FIRST, SECOND = "some/model", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.n_requests += 1
        if self.server.is_silent:
            self.server.closing.wait()
            return b""
        if self.path.startswith("/api/") and not self.server.status:
            return self.list_files()
        revision, name = self.path.split("/")[-2:]
        commit = self.server.main if revision == "main" else revision
        body = self.server.commits.get(commit, {}).get(name)
        self.send_response(self.server.status or (404 if body is None else 200))
        if self.server.error_code:
            self.send_header("X-Error-Code", self.server.error_code)
        elif commit not in self.server.commits:
            self.send_header("X-Error-Code", "RevisionNotFound")
        elif not self.server.status and (body or not self.server.is_mirror):  # a mirror answers with a bare 404
            self.send_header("X-Repo-Commit", commit)
            self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
        body = body if body and not self.server.status else b""
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def list_files(self):
        files = [{"type": "file", "path": name, "size": 1, "oid": ""} for name in self.server.commits[self.server.main]]
        self.send_response(200)
        self.end_headers()
        return json.dumps(files).encode()

    def do_GET(self):
        if not self.server.hangs_up:
            self.wfile.write(self.do_HEAD())
            self.server.main = max(self.server.commits)  # a newer commit is pushed during the first download

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    tokenizer = ByteTokenizer().as_library()
    tokenizer.add_special_tokens(["<|im_end|>"])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.status, server.hangs_up, server.main = None, False, FIRST
    server.error_code, server.is_mirror, server.is_silent, server.closing = None, False, False, threading.Event()
    server.n_requests, server.waits = 0, []
    files = {
        "config.json": b"{}",
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "<|im_end|>"}',
        "model.safetensors.index.json": b"{ }",
    }
    server.commits = {FIRST: files}
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", server.waits.append)  # between the client's retries
    monkeypatch.setattr("zoo.hub._silent_until", 0.0)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [503, 500, 429, 403])
def test_a_hub_that_fails_does_not_make_a_file_absent(hub, status):
    assert fetch(MODEL, "config.json") and fetch(MODEL, "tokenizer.json")
    hub.status = status
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not cached"):
        LibraryTokenizer.open(MODEL)
    hub.status = None
    assert LibraryTokenizer.open(MODEL).end_of_text == 257
    hub.status = status
    assert LibraryTokenizer.open(MODEL).end_of_text == 257


def test_what_the_cache_knows_to_be_absent_needs_no_hub(hub):
    assert fetch(MODEL, "generation_config.json") is None and fetch(MODEL, "model.safetensors.index.json")
    hub.status = 503
    assert fetch(MODEL, "generation_config.json") is None and fetch(MODEL, "model.safetensors") is None


def test_offline_the_cache_counts_as_whole_but_end_of_text_is_not_guessed(hub, monkeypatch):
    assert Path(fetch(MODEL, "config.json")).read_text() == "{}" and fetch(MODEL, "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(MODEL, "generation_config.json") is None
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not cached"):
        LibraryTokenizer.open(MODEL)


def test_a_download_that_breaks_off(hub):
    hub.hangs_up = True
    with pytest.raises(ValueError, match=r"Could not download config\.json"):
        fetch(MODEL, "config.json")


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (401, "GatedRepo", "is gated"),
        (403, "GatedRepo", "is gated"),
        (403, None, "gated or private"),
        (429, None, "rate limit"),
        (503, None, "status 503"),
    ],
)
def test_a_refusal_is_named_and_not_blamed_on_the_network(hub, zoo_command, status, error_code, message):
    hub.status, hub.error_code = status, error_code
    error = zoo_command("generate", MODEL, status=1).splitlines()[-1]
    assert message in error and "network" not in error


@pytest.fixture(params=["model.safetensors", "shards", "pytorch_model.bin"])
def chat_model(hub, request):
    """A model with a chat template and without some optional files, in each form of the weights."""
    export(net := zoo.GPT(257, 16, 2, 2, 16), ByteTokenizer(), "model")
    files = {file.name: file.read_bytes() for file in Path("model").iterdir()} | {"chat_template.jinja": b"text"}
    if request.param == "shards":
        files["1.safetensors"] = files.pop("model.safetensors")
        files["model.safetensors.index.json"] = b'{"weight_map": {"all": "1.safetensors"}}'
    elif request.param == "pytorch_model.bin":
        torch.save(load(files.pop("model.safetensors")), pickled := io.BytesIO())
        files["pytorch_model.bin"] = pickled.getvalue()
    hub.commits[FIRST] = files
    return net


@pytest.mark.slow
@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("fault", ["refused", "silent", 503, 429])
def test_a_cached_model_opens_without_waiting_for_a_hub_that_fails(
    hub, chat_model, is_mirror, fault, monkeypatch, recwarn
):
    hub.is_mirror = is_mirror
    zoo.load(MODEL)
    hub.n_requests = 0
    if fault == "refused":
        hub.shutdown()
        hub.server_close()
    elif fault == "silent":
        hub.is_silent = True
        monkeypatch.setattr("zoo.hub._TIMEOUT", 0.3)
    else:
        hub.status = fault
    assert not recwarn
    net, tokenizer = zoo.load(MODEL)
    assert torch.equal(net.embedding.weight, chat_model.embedding.weight)
    assert tokenizer.settings.templates == {"default": "text"}
    assert not hub.waits and (fault != "silent" or hub.n_requests <= 1)
    assert len(recwarn) == is_mirror  # only the hub itself lets the cache know which files a model lacks


def test_a_first_download_waits_out_a_rate_limit(hub, monkeypatch):
    hub.commits[FIRST]["chat_template.jinja"] = b"text"
    assert fetch(MODEL, "tokenizer_config.json")
    hub.status = 429
    monkeypatch.setattr(time, "sleep", lambda _: setattr(hub, "status", None))
    assert LibraryTokenizer.open(MODEL).settings.templates == {"default": "text"}


@pytest.fixture
def two_commits(hub):
    nets = {commit: zoo.GPT(257, 16, 2, 2, 16) for commit in (FIRST, SECOND)}
    for commit, net in nets.items():
        export(net, ByteTokenizer(), commit)
        hub.commits[commit] = {file.name: file.read_bytes() for file in Path(commit).iterdir()}
    return nets


def test_all_files_come_from_one_commit(two_commits, monkeypatch):
    def assert_is(source, commit):
        net = zoo.load(source)[0]
        assert net.source.location == f"{MODEL}@{commit}"
        assert torch.equal(net.embedding.weight, two_commits[commit].embedding.weight)

    assert_is(MODEL, FIRST)
    assert_is(MODEL, SECOND)
    with pytest.raises(ValueError, match="Check the spelling"):
        zoo.load(f"{MODEL}@v9")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is(f"{MODEL}@{FIRST}", FIRST)
    assert_is(MODEL, SECOND)


@pytest.mark.slow
def test_a_lora_run_keeps_a_base_from_the_hub_and_its_commit(hub, two_commits, fit):
    fit("run", f"--model.pretrained={MODEL}", "--model.lora.rank=2", "--trainer.max_steps=2")
    assert saved("run")["lora"]["base"]["source"] == f"{MODEL}@{FIRST}"
    shutil.rmtree("hub")
    hub.status = 503
    kept = zoo.load("run")[0].state_dict()
    shutil.rmtree("run/base")
    hub.status = None
    torch.testing.assert_close(zoo.load("run")[0].state_dict(), kept, rtol=0, atol=0)


@pytest.mark.slow
def test_a_runs_config_goes_on_with_the_commit_that_it_began_with(two_commits, fit, zoo_command):
    fit("run", f"--model.pretrained={MODEL}", "--trainer.max_steps=2")
    assert f"{MODEL}@{FIRST}" in Path("run/config.yaml").read_text()
    assert "Resuming" in zoo_command("fit", "--config=run/config.yaml", "--trainer.max_steps=3")
