"""What earlier releases stored, upgraded in memory as it is read."""

import csv
import io
from collections.abc import Callable
from typing import Any

Stored = dict[str, Any]

# What the identity of a run of format 1 or 2 never held, or held in a form that cannot be compared.
_UNRECORDED = ["model (its starting weights)", "model.pretrained (its weights)", "model (its hooks)", "*attribute)"]
_UNRECORDED += ["model.objective (its teacher)", "trainer.callbacks*", "trainer.plugins*", "trainer.sync_batchnorm"]
_UNRECORDED += ["data.path (all of its ids)"]


def upgrade_checkpoint(saved: Stored) -> Stored:
    """Upgrade a checkpoint in place. One that has the key "code" is already current."""
    version, run = saved.get("zoo_format", 2), saved.get("run", {})
    if isinstance(source := saved.get("reference"), str):  # its run has no copy in base/
        saved["reference"] = {"source": source, "as_given": source, "fingerprint": "unknown"}
    if "code" in saved:
        return saved
    code = {key.split()[0]: value for key, value in run.get("identity", {}).items() if key.endswith(" (its code)")}
    saved.setdefault("users_parts", list(code))
    saved["code"] = code if _rules(run) == 2 else {}  # the first release hashed code differently
    if "optimizer_states" in saved:
        saved["optimizer_states"] = list(map(_upgrade_optimizer_state, saved["optimizer_states"]))
    if run:
        identity, step = run["identity"], saved["global_step"]
        examples = step * identity["data.global_batch_size"]
        tokens = examples * identity["data.seq_len"]
        position = {"seed": identity["seed_everything"], "epoch": 0, "examples": examples, "tokens": tokens}
        saved["run"] = upgrade_record(run, version, lambda: [{"step": step}]) | {"position": position}
        if version == 1:
            saved["run"]["metrics"] = _as_csv(run["metrics"])
            upgrade_config(run["config"])
    return saved


def upgrade_record(record: Stored, version: int, rows: Callable[[], list[Any]]) -> Stored:
    """A run.json, or the same record in a checkpoint. `rows` gives the run's metrics."""
    if version > 2:
        return record
    rules, step = _rules(record), max((row["step"] for row in rows()), default=0)
    dropped = ("(the version of these rules)", "model.pretrained (its weights)", *[" (its code)"] * (rules == 1))
    return record | {
        "step": step,
        "state": "finished" if step >= record["max_steps"] else "unfinished",
        "parent": None,
        "starts": [],
        "rules": [rules],
        "template_date": record.get("data_rules", {}).get("date"),
        "loggers": [["TensorBoardLogger", version] for version in record.get("tensorboard", [])],
        "identity": {key: value for key, value in record["identity"].items() if not key.endswith(dropped)},
        "unrecorded": _UNRECORDED + ["* (its code)", "model (its frozen weights)"] * (rules == 1),
    }


def upgrade_config(config: Stored) -> None:
    """A run's config. The first release had no `model.schedule`, and spelt out the default of `data.field`."""
    model, data = config.get("model"), config.get("data")
    if isinstance(model, dict) and isinstance(data, dict) and "net" in model and "schedule" not in model:
        data["field"] = None if data.get("field") == "text" else data.get("field")


def _rules(record: Stored) -> int:
    """The version of `identity.RULES`. It is 1 also in a format 2 record whose run began under the first release."""
    return record.get("identity", {}).get("(the version of these rules)", 1)


def _as_csv(rows: list[Stored]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _upgrade_optimizer_state(stored: Stored) -> Stored:
    """An optimizer's state from a checkpoint of format 1 or 2, in the shape of torch's `state_dict()`.

    Those formats map each parameter's name to its state, group after group. Format 2 has all else under "(the rest)",
    with each group's settings under the name of its first parameter.
    """
    if "param_groups" in stored:
        return stored
    rest = stored.get("(the rest)", {"state": {}, "param_groups": {}})
    names = [name for name in stored if name != "(the rest)"]
    state, groups = dict(rest["state"]), list[dict[str, Any]]()
    for index, name in enumerate(names):
        if name in rest["param_groups"] or not groups:
            groups.append(rest["param_groups"].get(name, {}) | {"params": [], "param_names": []})
        groups[-1]["params"].append(index)
        groups[-1]["param_names"].append(name)
        state[index] = stored[name]
    return rest | {"state": state, "param_groups": groups}
