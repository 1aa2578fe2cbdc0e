"""Which folder a run belongs in, and where it starts: afresh, from its own checkpoint, or as a fork of another."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from zoo.errors import DamagedCheckpoint, ZooError
from zoo.files import claimed, local_path
from zoo.hashing import fingerprint
from zoo.io import checkpoint
from zoo.runs.contents import tensor_hash
from zoo.runs.folder import ELSEWHERE, Run, read_record, stored_record
from zoo.runs.identity import DRAWN, MODULES, PARENT, PRETRAINED, RunIdentity, Settings, Sketch, causes, is_code
from zoo.runs.layers import LayerHistory
from zoo.runs.metrics import History

_DEFAULT_NAME = re.compile(r".*-[0-9a-f]{10}(-\d+)?")
# A fork keeps whatever gives the weights and the optimizer's state their meaning.
_KEPT_BY_FORKS = ["model.class_path", "model.net*", "model.lora*", MODULES, "model (its frozen weights)"]
_KEPT_BY_FORKS += ["model.optimizer", "data.tokenizer*"]
_FREE_IN_FORKS = ["model.net.context_length", "*.dropout"]


class OtherExperiment(ZooError):
    """A folder or a checkpoint belongs to other settings."""


@dataclass
class Planner:
    """Plans a run without writing anything.

    The run's folder is the first of these: `folder`; the run folder of `ckpt_path`; `home`, which is the folder of its
    config, if that holds the same experiment; a folder under `runs/` whose name begins with `name`.
    """

    identity: RunIdentity
    max_steps: int
    name: str = "run"
    folder: str | Path | None = None
    ckpt_path: str | Path | None = None
    home: str | Path | None = None

    def __post_init__(self) -> None:
        self.damaged: set[Path] = set()  # planning reads no tensors, so the caller adds checkpoints with damaged ones
        self._built_weights = self.identity.draws
        self._opened: dict[tuple[Path, int, int], checkpoint.Checkpoint] = {}  # by path, inode and time

    def plan(self, found: Path | None = None) -> Run:
        """With `found`, the folder that an earlier plan chose, no other folder is considered."""
        given = None if self.ckpt_path in (None, "last") else local_path(str(self.ckpt_path))
        saved = self._read(given) if given and given.exists() else None
        if saved:  # its weights replace those that the model was built with
            keys = [DRAWN] if PRETRAINED in self.identity.values else [DRAWN, PRETRAINED]
            self.identity = self.identity.with_stored(saved["run"], *keys)
        folder = found or self._named_folder(given)
        run = Run(folder, self.identity, self.max_steps) if folder else self._default_folder()
        record = read_record(run.folder)
        # A run that failed before it first logged has nothing to lose, so a corrected command may reuse its folder.
        has_trained = record and (record["saved"] or History.read(run.folder).last("seconds"))
        damaged = self._resume_from_folder(run, record, given)
        if given and not _has_moved_past(run, given):
            self._start_from(run, saved or self._read(given), may_fork=bool(self.folder) and not run.checkpoint)

        if not run.checkpoint:
            if damaged or record.get("saved"):
                state = f"{', '.join(damaged)}: damaged" if damaged else "they are gone"
                raise ZooError(f"{run.folder} has no usable checkpoint ({state}). Restore one, or {ELSEWHERE}.")
            if self.ckpt_path:
                raise ZooError(f"--ckpt_path is last, but {run.folder} has no checkpoint. Leave it out to start.")
            if has_trained:
                self._require_same(run.folder, record, self._identity_for(record), f"To start a new run, {ELSEWHERE}.")
            if record:
                run.notes.append(f"{run.folder} has no checkpoint yet, so the run starts from step 0.")
        elif damaged:
            run.notes.append(f"{' and '.join(damaged)}: damaged, so the run goes back to {run.checkpoint.name}.")
        if has_trained and run.is_branching:
            self._require_same(run.folder, record, run.identity, f"To start a new run, {ELSEWHERE}.")
        if not record and run.checkpoint != run.last and not damaged:
            _require_no_foreign_files(run.folder)
        return run

    @contextmanager
    def claim(self, run: Run) -> Iterator[Run]:
        """Lock a planned run's folder. Yields a new plan, since another run may have used the folder meanwhile."""
        with claimed(run.folder, f"Another run is using {run.folder}. Wait for it, or {ELSEWHERE}."):
            current = self.plan(run.folder)
            if not current.checkpoint:
                current.notes = run.notes
            yield current

    def take_checkpoint(self, path: Path) -> checkpoint.Checkpoint:
        """A planned checkpoint, for the caller to change. The planner lets go of all that it has opened."""
        saved, self._opened = self._read(path), {}
        return saved

    def _named_folder(self, given: Path | None) -> Path | None:
        if self.folder:
            return local_path(self.folder)
        if given and (given.parent.parent / "run.json").exists():
            return given.parent.parent
        if self.home and (record := stored_record(Path(self.home))):
            is_same = not self._identity_for(record, may_be_fork=True).changes(record)
            return Path(self.home) if is_same and record["max_steps"] <= self.max_steps else None
        return None

    def _default_folder(self) -> Run:
        """Finds the experiment by each folder's record, since the hash in a folder's name can change with a release."""
        folders = [folder for folder in sorted(Path("runs").glob("*-*")) if _DEFAULT_NAME.fullmatch(folder.name)]
        records = {folder: record for folder in folders if (record := stored_record(folder))}
        changes = {folder: self.identity.changes(record) for folder, record in records.items()}
        same = [folder for folder in records if not changes[folder]]
        same = same or [folder for folder, record in records.items() if not self._identity_for(record).changes(record)]
        lengths = {records[folder]["max_steps"]: folder for folder in reversed(same)}
        if self.max_steps in lengths or (lengths and max(lengths) < self.max_steps):  # the longest run grows
            return Run(lengths.get(self.max_steps, lengths[max(lengths)]), self.identity, self.max_steps)

        name = f"{self.name}-{self.identity.folder_suffix()}" + (f"-{self.max_steps}" if same else "")
        while Path("runs", name) in records:  # a short run's folder keeps its name when that run grows
            name = f"again-{name}"
        notes = [] if same else _why_not_resumed(changes, records)
        return Run(Path("runs", name), self.identity, self.max_steps, notes)

    def _identity_for(self, record: Settings, may_be_fork: bool = False) -> RunIdentity:
        """The identity to compare with a stored run's. A fork or an unfinished run keeps its own starting weights."""
        if may_be_fork and PARENT in record["identity"]:
            return self.identity.with_stored(record, PARENT, DRAWN, PRETRAINED)
        if record["state"] == "unfinished" and self.identity.is_another_draw_of(record):
            return self.identity.with_stored(record, DRAWN)
        return self.identity

    def _resume_from_folder(self, run: Run, record: Settings, given: Path | None) -> list[str]:
        """Resume from the folder's newest intact checkpoint. Returns the names of the damaged ones that it skipped."""
        advice = f"To {'fork it' if given else 'start a new run'}, {ELSEWHERE}."
        if record.get("saved"):
            self._require_same(run.folder, record, self._identity_for(record, may_be_fork=True), advice)
        damaged = []
        for path in checkpoint.candidates(run.folder):
            try:
                saved = self._read(path)
            except DamagedCheckpoint:
                damaged.append(path.name)
                continue
            run.identity = self._identity_for(record or saved["run"], may_be_fork=True)
            self._require_same(path, saved["run"], run.identity, advice)
            _restore(run, path, saved)
            run.loggers, run.starts = saved["run"]["loggers"], (record or saved["run"])["starts"]
            if not (given or run.parent) and run.identity.values.get(DRAWN) != self.identity.values.get(DRAWN):
                run.notes.append("The model was built with another random draw of its weights; the run keeps its own.")
            if run.parent:
                run.notes.append(f"This run was forked from {run.parent['checkpoint']} at step {run.parent_step}.")
            break
        return damaged

    def _start_from(self, run: Run, saved: checkpoint.Checkpoint, may_fork: bool) -> None:
        """Resume or fork from the checkpoint that the user named."""
        path, record, step = saved["path"], saved["run"], saved["global_step"]
        parent = {"checkpoint": str(path.resolve()), "step": step, "run": fingerprint(record["identity"])}
        if run.parent and (run.parent["run"], run.parent_step) == (parent["run"], step):
            return
        if may_fork:
            self._fork(run, saved, parent)
        else:
            run.identity = self._identity_for(record, may_be_fork=True)
            self._require_same(path, record, run.identity, "To fork it, pass a new --trainer.default_root_dir.")
            if run.checkpoint and step <= run.step:
                run.notes.append(f"{run.folder} is at or past {path}. To branch off from that file, {ELSEWHERE}.")
                return
            _restore(run, path, saved)
        if step >= self.max_steps and not checkpoint.candidates(run.folder):
            raise ZooError(f"{path} is already at step {step}. To branch off from it, raise --trainer.max_steps.")

    def _fork(self, run: Run, saved: checkpoint.Checkpoint, parent: Settings) -> None:
        record, path = saved["run"], saved["path"]
        run.identity = self.identity.with_stored(record, PARENT, DRAWN, PRETRAINED)
        run.changes = run.identity.changes(record)
        kept = [*_KEPT_BY_FORKS, *(f"{name} (its code)" for name in saved["code"])]
        if refused := [key for key in run.changes if _matches(key, kept) and not _matches(key, _FREE_IN_FORKS)]:
            lines = [f"A fork keeps the model, tokenizer and optimizer of {path}:"]
            lines += _describe(refused, record, run.identity)
            raise OtherExperiment("\n".join([*lines, "To start a new run from its weights, use --model.pretrained."]))
        if tensors := self._untrained_changes(saved):
            raise OtherExperiment(
                f"A fork takes every tensor from {path}, so it would lose the new value of {tensors[0]}.\n"
                "Keep such a setting in a plain attribute, or in a buffer with persistent=False."
            )
        if record["max_steps"] != self.max_steps:
            run.changes.append("trainer.max_steps")
        _restore(run, path, saved)
        run.parent = parent
        of_parent = ("EarlyStopping", "ModelCheckpoint")  # they hold the parent's scores and files
        run.callback_states = {name: x for name, x in run.callback_states.items() if not name.startswith(of_parent)}
        if run.changes:
            origin = f"{parent['run']} at step {parent['step']}"
            run.identity = replace(run.identity, values=run.identity.values | {PARENT: origin})
        changed = ", ".join(causes(run.changes)) or "nothing"
        run.notes.append(f"Forking {path} at step {run.step}. Changed: {changed}.")

    def _untrained_changes(self, saved: checkpoint.Checkpoint) -> list[str]:
        """The tensors that training never changed, such as a constant buffer, and that now have other values."""
        stored, names = saved["run"].get("draws", {}), []
        for name in stored.keys() & self._built_weights.keys() & saved["state_dict"].keys():
            old, new = Sketch(*stored[name]), Sketch(*self._built_weights[name])
            is_same = old.hash == new.hash or old.size != new.size or (old.size > 1 and new.is_drawn_like(old))
            if not is_same and tensor_hash(saved["state_dict"][name]) == old.hash:
                names.append(name)
        return sorted(names)

    def _require_same(self, place: Path, record: Settings, identity: RunIdentity, advice: str) -> None:
        changes = identity.changes(record)
        lines = _describe(changes, record, identity)
        if (planned := record["max_steps"]) > self.max_steps:
            lines.append(f"  trainer.max_steps: {planned} there, {self.max_steps} here; a run can only grow")
        if any(map(is_code, changes)) and (place / "code").is_dir():
            lines.append(f"The code that it ran is in {place / 'code'}.")
        if lines:
            raise OtherExperiment("\n".join([f"{place} holds a different experiment:", *lines, advice]))

    def _read(self, path: Path) -> checkpoint.Checkpoint:
        if path.resolve() in self.damaged:
            raise DamagedCheckpoint(path)
        key = (path, path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else (path, 0, 0)
        saved = self._opened[key] = self._opened.get(key) or checkpoint.read(path, verified=False)
        if "run" not in saved or "optimizer_states" not in saved:
            raise ZooError(f"{path} holds no run to resume. To start from its weights, use --model.pretrained.")
        return saved


def _restore(run: Run, path: Path, saved: checkpoint.Checkpoint) -> None:
    record = saved["run"]
    run.checkpoint, run.step, run.callback_states = path, saved["global_step"], saved.get("callbacks", {})
    run.history, run.position = History.parse(record["metrics"]), record["position"]
    run.parent, run.rules, run.breaches = record["parent"], record["rules"], record.get("breaches", [])
    run.layers = LayerHistory.parse(record.get("layers", ""))
    run.template_date = record["template_date"]
    if record["max_steps"] < run.max_steps and not run.changes:
        run.changes = ["trainer.max_steps"]
        run.notes.append(
            f"The run grows from {record['max_steps']} to {run.max_steps} steps; its schedule is recomputed."
        )
    if "unrecorded" in record:
        unknown = ", ".join(key for key in run.identity.unrecorded_in(record) if not key.endswith("attribute)"))
        run.notes.append(
            f"An earlier zoo began this run, and did not record {unknown or 'all that counts today'}. "
            "The run resumes without a check that this is unchanged."
        )


def _has_moved_past(run: Run, given: Path) -> bool:
    """Whether the run no longer needs the checkpoint that the user named. A fork's parent may have replaced it."""
    if not run.checkpoint:
        return False
    if run.parent and run.parent["checkpoint"] == str(given.resolve()):
        return run.step < run.max_steps or not given.exists()
    return given.exists() and given.samefile(run.checkpoint)


def _why_not_resumed(changes: dict[Path, list[str]], records: dict[Path, Settings]) -> list[str]:
    """Notes on stored runs that differ in no setting, since the user may have expected one of them to resume."""
    notes: dict[str, str] = {}  # one for each cause
    for folder, changed in changes.items():
        keys = causes(changed)
        if all(key.endswith("(its text)") for key in keys):
            notes.setdefault("text", f"The text differs from that of {folder}")
        elif all(map(is_code, keys)):
            notes.setdefault("code", f"The code differs from that of {folder}")
        elif set(keys) <= {DRAWN, PRETRAINED}:
            notes.setdefault("weights", f"The starting weights differ from those of {folder}")
        elif records[folder]["state"] == "unfinished" and all(key.endswith(("attribute)", " set)")) for key in keys):
            notes[str(folder)] = f"The unfinished run {folder} differs in {', '.join(keys)}"
    return [f"{note}, so this is a new run." for note in notes.values()]


def _require_no_foreign_files(folder: Path) -> None:
    for name in ("config.yaml", "metrics.csv", "loss.png", "layers.csv", "layers.png", "code"):
        if (folder / name).exists():
            raise ZooError(f"{folder} is not a run folder, and training would overwrite its {name}. So {ELSEWHERE}.")


def _describe(keys: list[str], record: Settings, identity: RunIdentity) -> list[str]:
    return [f"  {key}: {record['identity'].get(key)} there, {identity.values.get(key)} here" for key in causes(keys)]


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
