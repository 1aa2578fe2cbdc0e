"""The run folder: whose it is, how far it got, and where training takes up. docs/formats.md describes its files."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zoo.errors import ZooError
from zoo.files import read_json, write_json
from zoo.io import checkpoint
from zoo.training.experiment import Settings, differences, folder_suffix

FORMAT = 1
_ELSEWHERE = "pass another --trainer.default_root_dir"


@dataclass
class Run:
    """One experiment in one folder. Making and planning it writes nothing."""

    folder: Path
    identity: Settings
    max_steps: int
    start: Path | None = None  # the checkpoint that training takes up from
    step: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # of metrics.csv
    notes: list[str] = field(default_factory=list)  # what the user should know of the plan

    @property
    def finished(self) -> bool:
        return self.step >= self.max_steps

    @property
    def last(self) -> Path:
        return self.folder / "checkpoints" / "last.ckpt"

    @classmethod
    def in_default_folder(cls, name: str, identity: Settings, max_steps: int) -> "Run":
        """This experiment's folder under `runs/`. A run shorter than the one that is there gets its own."""
        suffix, runs = folder_suffix(identity), Path("runs")
        for ending in (f"{suffix}-{max_steps}", suffix):
            for folder in sorted(runs.glob(f"*-{ending}")):
                if _record(folder).get("max_steps", 0) > max_steps:
                    return cls(runs / f"{name}-{suffix}-{max_steps}", identity, max_steps)
                return cls(folder, identity, max_steps)
        run = cls(runs / f"{name}-{suffix}", identity, max_steps)
        for other in sorted(runs.glob(f"{glob.escape(name)}-{suffix[:6]}????"))[:1]:
            run.notes.append(f"The text differs from that of {other}, so this is a new run.")
        return run

    def plan(self, given: Path | None = None) -> None:
        """Find where to take up: the folder's newest whole checkpoint, or `given` if that is further on."""
        record, damaged = _record(self.folder), []
        if record:
            self._require_same(self.folder, record, f"To start a new run, {_ELSEWHERE}.")
        for path in checkpoint.candidates(self.folder):
            try:
                self._take_up(path, f"To start a new run, {_ELSEWHERE}.")
                break
            except checkpoint.DamagedCheckpoint:
                damaged.append(path.name)
        if given and not (self.start and given.exists() and given.samefile(self.start)):
            self._take_up(given, "To start a new run from its weights, use --model.pretrained.")
        if damaged and self.start:
            self.notes.append(f"{' and '.join(damaged)}: damaged, so the run goes back to {self.start.name}.")
        elif not self.start and (damaged or record.get("saved")):
            state = f"{', '.join(damaged)}: damaged" if damaged else "they are gone"
            raise ZooError(f"{self.folder} has no usable checkpoint ({state}). Restore one, or {_ELSEWHERE}.")
        elif not self.start and record:
            self.notes.append(f"{self.folder} has no checkpoint yet, so the run starts from step 0.")
        elif not record and self.start != self.last:
            for name in ("config.yaml", "metrics.csv", "loss.png"):
                if (self.folder / name).exists():
                    raise ZooError(f"{self.folder} is no run folder, and its {name} would be lost. So {_ELSEWHERE}.")
        if self.start and not self.finished:
            self.notes.append(f"Resuming at step {self.step} of {self.max_steps}, from {self.start}.")

    def _take_up(self, path: Path, advice: str) -> None:
        saved = checkpoint.read(path)
        if "run" not in saved or "optimizer_states" not in saved:
            raise ZooError(f"{path} holds no run to resume. To start from its weights, use --model.pretrained.")
        self._require_same(path, saved["run"], advice)
        if self.start and saved["global_step"] <= self.step:
            self.notes.append(f"{self.folder} is at or past {path}. To branch off from that file, {_ELSEWHERE}.")
            return
        self.start, self.step, self.rows = path, saved["global_step"], saved["run"]["metrics"]
        if (before := saved["run"]["max_steps"]) != self.max_steps:
            self.notes.append(f"The run grows from {before} to {self.max_steps} steps; its schedule is recomputed.")

    def _require_same(self, place: Path, record: dict[str, Any], advice: str) -> None:
        old, new = record["identity"], self.identity
        lines = [f"  {key}: {old.get(key)} there, {new.get(key)} here" for key in differences(old, new)]
        if record["max_steps"] > self.max_steps:
            lines.append(
                f"  trainer.max_steps: {record['max_steps']} there, {self.max_steps} here; a run can only grow"
            )
        if lines:
            raise ZooError("\n".join([f"{place} holds a different experiment:", *lines, advice]))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. The lock ends with the process, however that ends."""
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise ZooError(f"Another run is using {self.folder}. Wait for it, or {_ELSEWHERE}.") from None
        except OSError as error:
            raise ZooError(f"Could not write to the run folder {self.folder}: {error.strerror}.") from None
        try:
            self.write_record(saved=bool(checkpoint.candidates(self.folder)))
            yield
        finally:
            lock.release()

    def write_record(self, saved: bool) -> None:
        record = {"format": FORMAT, "max_steps": self.max_steps, "saved": saved, "identity": self.identity}
        write_json(self.folder / "run.json", record)


def _record(folder: Path) -> dict[str, Any]:
    if not (path := folder / "run.json").is_file():
        return {}
    try:
        record = read_json(path)
    except ZooError as error:
        raise ZooError(f"{error}\nDelete that file, and the run goes on from its checkpoints.") from None
    if record.get("format") != FORMAT:
        raise ZooError(f"{path} is from a newer zoo or another program. Upgrade zoo, or {_ELSEWHERE}.")
    return record
