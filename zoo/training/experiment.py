"""What makes two runs the same experiment."""

import ast
import inspect
import textwrap
from contextlib import suppress
from typing import Any

from torch import nn

from zoo.components.roles import description_of
from zoo.data.store import fingerprint
from zoo.registry import Part, flatten, is_built_in
from zoo.training.datamodule import TextData
from zoo.training.module import LanguageModel

Settings = dict[str, Any]

TEXT = ("data.path (its text)", "data.val_path (its text)")
ORIGIN = "model.pretrained (its weights)"
TRAINER_KEYS = ["max_steps", "gradient_clip_val", "gradient_clip_algorithm", "precision", "log_every_n_steps"]
TRAINER_KEYS += ["val_check_interval", "limit_train_batches", "limit_val_batches"]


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
    return (
        settings
        | _own_code(model.net)
        | {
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
    )


def _own_code(net: nn.Module) -> Settings:
    """A hash of each class of the user's parts. Comments and layout do not count."""
    classes = {cls for module in net.modules() for cls in type(module).__mro__ if issubclass(cls, Part)}
    hashes = {}
    for cls in classes:
        if not is_built_in(cls):
            with suppress(OSError, TypeError, SyntaxError):  # a class from an interactive session has no source
                code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(cls))))
                hashes[f"{cls.__name__} (its code)"] = fingerprint(code)
    return dict(sorted(hashes.items()))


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
