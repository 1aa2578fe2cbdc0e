"""A run goes on under the rules that it began with, such as its template's date, or documents without a start token."""

from contextlib import suppress
from typing import Any

from zoo.errors import ZooError
from zoo.training.experiment import RULES, Experiment, Settings, is_text
from zoo.training.module import LanguageModel
from zoo.training.source import VERSION_1, BatchSource
from zoo.training.trainer import in_steps

_FOLLOW_FROM_RULES = ("data.tokenizer", "data.chat_template", "trainer.limit_train_batches (windows)")


def follow_stored_run(
    model: LanguageModel, data: BatchSource, trainer: dict[str, Any], records: list[Settings]
) -> None:
    """Give `data` the rules of the stored run that it would continue under them, if there is one."""

    def plan() -> tuple[Experiment, int]:
        data.fit_to(model.net)
        options = in_steps(trainer, data)
        return Experiment.of(model, data, options), options["max_steps"]

    own = data.rules()
    others = [record for record in records if _rules_of(record) != own]
    if not others:
        return
    fresh, _ = plan()
    if any(record not in others and not fresh.changes(record["identity"]) for record in records):
        return
    for record in others:
        if all(is_text(key) or key in _FOLLOW_FROM_RULES for key in fresh.changes(record["identity"])):
            data.follow(_rules_of(record))
            with suppress(ZooError):  # under those rules the files may not be readable at all
                experiment, max_steps = plan()
                if not experiment.changes(record["identity"]) and max_steps >= record["max_steps"]:
                    return
            data.follow(own)


def _rules_of(record: Settings) -> Settings:
    return record.get("data_rules", {}) if RULES in record["identity"] else VERSION_1
