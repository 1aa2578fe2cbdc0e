import errno
import fcntl
import os
import re
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from zoo import files


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_files_are_synced_where_folders_and_read_only_descriptors_cannot_be(monkeypatch):
    synced = []

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            failing(errno.EBADF)()
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    files.write_text(Path("a"), "one")
    with files.atomic(Path("folder")) as partial:
        partial.mkdir()
        (partial / "b").write_text("two")
    assert synced == [Path("a").stat().st_ino, Path("folder/b").stat().st_ino]


def test_a_sync_that_fails_keeps_the_old_file(monkeypatch):
    Path("a").write_text("old")
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(ValueError, match="Could not write a"):
        files.write_text(Path("a"), "new")
    assert Path("a").read_text() == "old"


@pytest.mark.parametrize("flock", [fcntl.flock, failing(errno.ENOSYS), failing(errno.ENOLCK)])
def test_a_lock_keeps_others_out_while_it_is_held(flock, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    with files.locked(Path(".lock")), pytest.raises(TimeoutError), files.locked(Path(".lock"), wait=False):
        pass
    with files.locked(Path(".lock"), wait=False):
        assert Path(".lock").exists()  # it marks a run folder


def test_without_flock_the_lock_of_a_job_killed_on_another_node_ends(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    with files.locked(Path(".lock")):
        left_behind = Path(".lock.lease").read_text()
    assert socket.gethostname() in left_behind
    Path(".lock.lease").write_text(re.sub(re.escape(socket.gethostname()), "another-node", left_behind, count=1))
    with files.locked(Path(".lock"), wait=False):
        assert "another-node" not in Path(".lock.lease").read_text()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("url", ["memory://bucket/run", "S3://b/x", "https://host/x", "memory://", "cache::gs://b/x"])
def test_a_url_is_no_path(url, kind):
    with pytest.raises(ValueError, match="is a URL"):
        files.local_path(kind(url))
    with pytest.raises(ValueError, match="is a URL"):
        files.write_text(Path(url, "a"), "text")
    with pytest.raises(ValueError, match="is a URL"), files.claimed(Path(url), "busy"):
        pass
    assert not list(Path().iterdir())


def test_other_paths_pass_with_the_home_folder_filled_in():
    for name in ("C:/runs", r"C:\runs", "runs/12:30/a", "lr:3", "12:/a", "~draft", "/mnt/s3:/a"):
        assert files.local_path(name) == Path(name)
    assert files.local_path("~/a") == Path.home() / "a"


def test_a_second_writer_leaves_the_first_ones_work_alone():
    with files.atomic(Path("a")) as partial:
        partial.write_text("first")
        files.write_text(Path("a"), "second")
    assert Path("a").read_text() == "first" and list(Path().iterdir()) == [Path("a")]


@pytest.mark.slow
def test_what_a_killed_writer_left_is_removed_by_the_next():
    script = """
import os, pathlib, zoo.files
with zoo.files.atomic(pathlib.Path("a[1]")) as partial:
    partial.mkdir()
    (partial / "half").touch()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert list(Path().glob(".*.partial/half"))
    files.write_text(Path("a[1]"), "whole")
    assert list(Path().iterdir()) == [Path("a[1]")]


@pytest.mark.parametrize(
    "argv",
    [
        ["export", "source", "memory://bucket/a"],
        ["export", "memory://bucket/a", "out"],
        ["validate", "memory://bucket/a"],
        ["check", "--config", "memory://bucket/a.yaml"],
        ["generate", "memory://bucket/a"],
        ["list", "--plugin", "memory://bucket/a.py"],
        ["eval", "source", "--tasks", "a", "--out", "memory://bucket/a"],
        ["probe", "tiny_gpt.yaml", "--out", "memory://bucket/a"],
        ["fit", "--config", "memory://bucket/a.yaml"],
        ["fit", "--config", "tiny_gpt.yaml", "--data.path", "memory://bucket/a"],
    ],
)
def test_a_command_refuses_a_url(argv, zoo_command):
    assert "is a URL" in zoo_command(*argv, status=1) and not Path("memory:").exists()
