"""From settings to a job that is ready to train."""

from pathlib import Path
from typing import Any

from zoo.cli.architecture import describe_net, describe_recipe, is_net, with_vocabulary
from zoo.cli.config import Config
from zoo.cli.settings import Setting, Settings
from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer, rebuild
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.io.loading import load
from zoo.lab.checks import CHECKS, Reach, require_trainable
from zoo.models.build import build, build_with_weights
from zoo.registry import Description, flatten
from zoo.training.datamodule import TextData
from zoo.training.experiment import ORIGIN, RULES, TRAINER_KEYS, differences
from zoo.training.fitting import Job
from zoo.training.module import LanguageModel

_FREE_WHEN_TUNING = ("model.net.dropout", "model.net.activation_checkpointing")


def assemble(settings: Settings, compared: bool = False) -> tuple[Job, str]:
    """The job, and the text of its config.yaml. A run that is `compared` with others reaches more breaches."""
    path = settings.last("ckpt_path")
    saved = checkpoint.read(Path(path)) if path not in (None, "last", "null") else None
    overridden = "trainer.max_steps" if settings.last("trainer.max_epochs") else None
    layers = [*(stored for stored in stored_settings(saved, str(path)) if stored.key != overridden), *settings]
    config = Config(layers)
    model_options, data_options = config.section("model"), config.section("data")

    if source := model_options.pop("pretrained"):
        net, tokenizer, description = _pretrained(source, layers)
        if data_options["tokenizer"] is not None:
            raise ZooError("A pretrained model brings its own tokenizer. Leave data.tokenizer out.")
        data_options["tokenizer"] = tokenizer
        data = TextData(**data_options)
    else:
        description = describe_net(layers)
        data_options["tokenizer"] = data_options["tokenizer"] or (rebuild(saved["tokenizer"]) if saved else "bytes")
        data = TextData(**data_options)
        net = build(with_vocabulary(description, data.tokenizer.vocab_size))
    recipe = describe_recipe(layers)
    model = LanguageModel(net, **model_options, **recipe)  # type: ignore[arg-type]
    if saved and not source:
        model.origin = saved.get("run", {}).get("identity", {}).get(ORIGIN)

    own = {name: config.config[name] for name in ("ckpt_path", "save_every_steps", "save_every_minutes")}
    own |= {"name": settings.name, "home": settings.home, "seed": config.config.seed_everything}
    job = Job(model, data, **own, **config.section("trainer"))
    config.config.allow_breach = list(dict.fromkeys(config.config.allow_breach))
    _check(job, config.config.allow_breach, compared)
    if saved:  # config.yaml goes on with this run, and names its checkpoint only for what no setting can say
        has_more = not source and (model.origin or not isinstance(data_options["tokenizer"], str))
        config.config.trainer.default_root_dir = str(job.run.folder)
    config.config.ckpt_path = str(job.run.last) if saved and has_more else None
    return job, config.dump({"net": description} | recipe, settings.plugins)


def _check(job: Job, allowed: list[str], compared: bool) -> None:
    net, data, ranks = job.model.net, job.data, job.trainer.world_size
    micro_batch_size, micro_batches = data.divide(ranks)
    reach = Reach(
        seq_len=data.seq_len,
        mask_documents=getattr(data, "mask_documents", False),
        precision=job.trainer.precision,
        micro_batch_size=micro_batch_size,
        micro_batches=micro_batches,
        ranks=ranks,
        activation_checkpointing=getattr(net, "activation_checkpointing", False),
        compared=compared,
    )
    if RULES not in job.run.identity:  # the first release began this run, so the checks added since do not stop it
        allowed = list(CHECKS)
    warnings, job.run.breaches = require_trainable(net, reach, allowed)
    job.run.notes += warnings


def stored_settings(saved: checkpoint.Checkpoint | None, source: str) -> list[Setting]:
    """The settings of a checkpoint's run. None of them can name code to import."""
    recipe: dict[str, Any] = saved.get("run", {}).get("config", {}) if saved else {}
    stored = [Setting("seed_everything", recipe["seed_everything"], source)] if recipe else []
    if saved and (breaches := saved.get("run", {}).get("breaches")):
        stored.append(Setting("allow_breach", breaches, source))
    for section in ("model", "data", "trainer"):
        for name, value in recipe.get(section, {}).items():
            is_inside = name == "pretrained" or (
                name == "tokenizer" and value not in ("bytes", "bpe")
            )  # the file has it
            if (name, value) == ("field", "text") and saved and saved["zoo_format"] == 1:  # which spelt out the default
                continue
            if name in TRAINER_KEYS or not (section == "trainer" or is_inside):
                stored.append(Setting(f"{section}.{name}", value, source))
    return stored


def _pretrained(source: str, settings: list[Setting]) -> tuple[Decoder, Tokenizer, Description]:
    net, tokenizer = load(source)
    own = description_of(net)
    wanted = describe_net(settings, own) if any(map(is_net, settings)) else own
    changed = differences(*(flatten({"model.net": description}) for description in (own, wanted)))
    if fixed := [key for key in changed if key not in _FREE_WHEN_TUNING]:
        raise ZooError(
            f"A pretrained model brings its own architecture, but the settings change {', '.join(fixed[:3])}.\n"
            "Leave model.net out, as finetune.yaml does."
        )
    if changed:
        net = build_with_weights(wanted, net.state_dict())
        net.start_token, net.is_pretrained = tokenizer.end_of_text, True
    return net, tokenizer, wanted
