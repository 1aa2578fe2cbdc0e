"""A run, and the record that its folder keeps of it. docs/formats.md describes the files."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.files import atomic, read_json, write_json
from zoo.io import checkpoint
from zoo.io.migrations import upgrade_record
from zoo.runs.identity import RunIdentity, Settings
from zoo.runs.layers import LayerHistory
from zoo.runs.metrics import History

FORMAT = 3
BEST = Path("checkpoints", "best.ckpt")
_CLEARLY_WORSE = 0.05  # as a share of the best loss
ELSEWHERE = "pass another --trainer.default_root_dir"


@dataclass
class Run:
    """One experiment in one folder. Planning fills it in, and training keeps it current."""

    folder: Path
    identity: RunIdentity
    max_steps: int
    notes: list[str] = field(default_factory=list)  # printed before training starts

    # The rest of run.json
    step: int = 0
    state: str = "unfinished"  # or finished, stopped early, diverged
    parent: Settings | None = None  # for a fork: the checkpoint, its step, and a hash of its run's identity
    starts: list[Settings] = field(default_factory=list)
    rules: list[int] = field(default_factory=list)  # the versions of `identity.RULES` that it trained under
    breaches: list[str] = field(default_factory=list)  # failed checks that the user allowed
    template_date: str | None = None  # the date that a chat template prints
    loggers: list[list[Any]] = field(default_factory=list)  # each logger's class, and its name for this run

    # The checkpoint that training resumes from, and what it holds
    checkpoint: Path | None = None
    history: History = field(default_factory=History)
    layers: LayerHistory = field(default_factory=LayerHistory)
    position: Settings = field(default_factory=dict)  # in the data: seed, epoch, examples in it, tokens in all
    callback_states: Settings = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)  # the settings in which this run differs from the checkpoint

    @property
    def last(self) -> Path:
        return self.folder / "checkpoints" / "last.ckpt"

    @property
    def is_branching(self) -> bool:
        """Whether training starts from a checkpoint that lies outside this folder."""
        return self.checkpoint is not None and self.checkpoint.resolve().parent != self.last.resolve().parent

    @property
    def parent_step(self) -> int:
        return self.parent["step"] if self.parent else 0

    def record(self) -> Settings:
        names = ("state", "step", "max_steps", "parent", "starts", "rules", "breaches", "template_date", "loggers")
        draws = {name: list(sketch) for name, sketch in self.identity.draws.items()}
        return {name: getattr(self, name) for name in names} | {"identity": self.identity.values, "draws": draws}

    def draw(self) -> None:
        if self.layers.rows:
            self.layers.plot(self.folder / "layers.png")
        self.history.plot(self.folder / "loss.png")

    def record_start(self, hardware: str, code: dict[str, Path]) -> None:
        """Add this start or resume to run.json, and copy the user's files into `code/` under the given names."""
        packages = {"zoo": "decoder-zoo", "torch": "torch", "lightning": "lightning"}
        versions = {"python": platform.python_version()} | {name: version(wheel) for name, wheel in packages.items()}
        start = {"date": datetime.now(UTC).isoformat(timespec="seconds"), "step": self.step, "versions": versions}
        self.starts = [*self.starts, start | {"hardware": hardware, "git_commit": _git_commit()}]
        self.write_record()
        for name, source in code.items():
            with atomic(self.folder / "code" / name) as partial:
                partial.write_bytes(source.read_bytes())

    def write_record(self) -> None:
        saved = bool(checkpoint.candidates(self.folder))
        write_json(self.folder / "run.json", {"format": FORMAT, "saved": saved} | self.record())


def read_record(folder: Path) -> Settings:
    """A folder's run.json in today's format, or nothing if it has none."""
    if not (path := folder / "run.json").is_file():
        return {}
    advice = "Delete that file, and the run goes on from its checkpoints."
    try:
        record = read_json(path)
    except ZooError as error:
        raise ZooError(f"{error}\n{advice}") from None
    if record.get("format") not in range(1, FORMAT + 1):
        raise ZooError(f"{path} is from a newer zoo or another program. Upgrade zoo, or {ELSEWHERE}.")
    kinds = {"max_steps": int, "saved": bool, "identity": dict}
    kinds |= {"step": int, "state": str, "starts": list, "rules": list} if record["format"] > 2 else {}
    for name, kind in kinds.items():
        if type(record.get(name)) is not kind:
            raise ZooError(f"{path} has no valid {name}. {advice}")
    return upgrade_record(record, record["format"], lambda: History.read(folder).rows)


def stored_record(folder: Path) -> Settings:
    """A folder's record, from run.json or else from a checkpoint. It is empty if neither can be read."""
    with suppress(ZooError, OSError):
        if record := read_record(folder):
            return record
    for path in checkpoint.candidates(folder):
        with suppress(ZooError, OSError, KeyError):
            return checkpoint.read(path, verified=False)["run"]
    return {}


def worse_than_best(folder: Path, parent: Settings | None) -> str | None:
    """A message for the user, if a run's last validation is clearly worse than that of its best.ckpt."""
    history = History.read(folder)
    best, last = history.best(parent["step"] if parent else -1), history.last("val_loss")
    if not (best and last and (folder / BEST).exists()):
        return None
    if last["val_loss"] <= best["val_loss"] + _CLEARLY_WORSE * abs(best["val_loss"]):
        return None
    return (
        f"The last validation loss, {last['val_loss']:.4g}, is clearly worse than the best, "
        f"{best['val_loss']:.4g} at step {best['step']}."
    )


def _git_commit() -> str | None:
    """The commit of the working directory, with `-dirty` if tracked files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
