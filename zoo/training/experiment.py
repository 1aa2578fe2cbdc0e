"""What makes two runs the same experiment."""

from typing import Any

from zoo.components.roles import description_of
from zoo.data.store import fingerprint
from zoo.registry import flatten
from zoo.training.datamodule import TextData
from zoo.training.module import LanguageModel

Settings = dict[str, Any]

TEXT = ("data.path (its text)", "data.val_path (its text)")
ORIGIN = "model.pretrained (its weights)"
TRAINER_KEYS = ("max_steps", "gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "log_every_n_steps")


def recipe(model: LanguageModel, data: TextData, trainer: Settings) -> Settings:
    """A config that repeats the run, in plain values only: it goes into checkpoints."""
    hyperparameters = {name: list(value) if type(value) is tuple else value for name, value in model.hparams.items()}
    return {
        "seed_everything": data.seed,
        "model": {"net": description_of(model.net), **hyperparameters},
        "data": data.options(),
        "trainer": {name: trainer[name] for name in TRAINER_KEYS if isinstance(trainer.get(name), int | float | str)},
    }


def identity(model: LanguageModel, data: TextData, trainer: Settings) -> Settings:
    """The settings that decide the weights, apart from the run's length, under the keys that users know."""
    store, clip = data.store, float(trainer.get("gradient_clip_val", 0))
    settings = flatten(recipe(model, data, trainer)["model"], "model.")
    for key in ("model.compile", "model.net.activation_checkpointing"):
        settings.pop(key, None)
    return settings | {
        ORIGIN: model.origin,
        "seed_everything": data.seed,
        TEXT[0]: store.train.digest,
        TEXT[1]: store.val.digest,
        "data.tokenizer": "bytes" if store.tokenizer.vocab_size == 257 else fingerprint(store.tokenizer.describe()),
        "data.seq_len": data.seq_len,
        "data.global_batch_size": data.global_batch_size,
        "data.mask_documents": data.mask_documents,
        "trainer.gradient_clip_val": clip,
        "trainer.gradient_clip_algorithm": trainer.get("gradient_clip_algorithm", "norm") if clip else None,
        "trainer.limit_train_batches (windows)": data.max_windows,
    }


def differences(old: Settings, new: Settings) -> list[str]:
    """The keys whose values differ. Of two different parts, only the options that both have count."""
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [
        key for key in keys if (key in old and key in new) or not any(key.startswith(f"{other}.") for other in keys)
    ]


def folder_suffix(settings: Settings) -> str:
    """Six characters for the settings and four for the text, so a run on changed text can be told from a new one."""
    others = {key: float(value) if type(value) is int else value for key, value in settings.items() if key not in TEXT}
    return fingerprint(others)[:6] + fingerprint([settings[key] for key in TEXT])[:4]
