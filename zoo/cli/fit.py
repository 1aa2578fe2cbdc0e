"""`zoo fit`."""

from zoo.cli.architecture import is_part
from zoo.cli.arguments import Parser
from zoo.cli.lightning_cli import ZooCLI, make_job
from zoo.cli.list import entry
from zoo.cli.settings import Setting, Settings
from zoo.cli.summary import print_summary
from zoo.errors import ZooError
from zoo.registry import PARTS, find, is_built_in
from zoo.values import dump_yaml

# The flags that have no line of help of their own, or a long one.
_FIRST_HELP = {
    "--config": "A YAML file or a preset's name. Later files and flags override earlier ones.",
    "--size": "The number that values such as `32 * size` follow, as in modern.yaml.",
    "--plugin": "A file or module that registers your parts.",
    "--print_config": "Print every setting.",
    "--model, --data": "A LightningModule and a LightningDataModule of your own, such as mine.Module.",
    "--seed_everything": "Decides the initial weights, the batches and dropout.",
}
_PART_HELP = {
    "--model.net.*": "The architecture; block.norm, block.attn and block.mlp choose parts. See `zoo list`.",
    "--model.optimizer": "muon (the default) or another of `zoo list`. Likewise .schedule and .objective.",
}
_SHARED_LINES = {  # a flag and the others that its line also covers -> that line
    ("--save_every_steps", "--save_every_minutes"): "Steps between saves. --save_every_minutes is 10 by default.",
    ("--model.betas", "--model.momentum"): "AdamW's two decay rates, under muon and adamw. .momentum is Muon's.",
    ("--model.decay_share", "--model.final_lr_share"): "The run's last share, in which rates fall to .final_lr_share.",
    ("--model.lr", "--model.embedding_lr"): "The peak rate; under muon, AdamW's. Untied embeddings take .embedding_lr.",
    ("--model.base_width", "--model.base_batch_tokens", "--model.base_run_tokens"): (
        "The d_model that the rates were tuned at. Likewise .base_batch_tokens and .base_run_tokens."
    ),
    ("--model.lr_scales", "--model.decay_scales"): 'Factors by pattern: {"blocks.0.*": 0.5}. Likewise .decay_scales.',
    ("--data.val_path", "--data.val_share"): "Validation text. Without it, the last .val_share is held out.",
    ("--data.field", "--data.encoding"): "The rows' field with the text. .encoding is that of the files.",
    ("--data.conversations", "--data.drop"): "Whether rows are chats. .drop leaves out their reasoning or tools.",
    ("--data.chat_template", "--data.chat_template_kwargs"): (
        "A Jinja file that replaces the model's chat template. .chat_template_kwargs sets its switches."
    ),
    ("--data.tokenizer", "--data.vocab_size"): "bytes (the default), bpe (of .vocab_size), a hub name or a file.",
    ("--data.global_batch_size", "--data.micro_batch_size"): "Sequences per step. .micro_batch_size splits them.",
}
_TRAINER_HELP = {
    "--trainer.max_steps": "Optimizer steps in the run.",
    "--trainer.val_check_interval": "Optimizer steps between validations.",
    "--trainer.default_root_dir": "The run folder; by default one under runs/.",
    "--trainer.devices": "How many devices to train on.",
    "--trainer.strategy": "ddp, fsdp2, or FSDP2Strategy with .expert_parallel and .context_parallel.",
    "--trainer.precision": "By default bf16-mixed where that is native, and else 32-true.",
    "--trainer.*": "Any other option of Lightning's Trainer; --print_config lists them.",
}


def parser() -> Parser:
    example = "zoo fit --config tiny_gpt.yaml --data.path corpus.txt --model.net.block.mlp SwiGLU"
    return Parser("fit", "--config FILE [--config FILE ...] [--KEY VALUE ...]", example)


def main(argv: list[str]) -> None:
    if not argv:
        raise ZooError("Name a config: zoo fit --config tiny_gpt.yaml")
    settings = Settings(argv)
    if any(setting.key in ("h", "help") or setting.key.endswith(".help") for setting in settings):
        print(_help(settings))
    elif settings.has("print_config"):
        if settings.last("print_config"):
            raise ZooError("--print_config takes no value: it prints every setting.")
        print(dump_yaml(ZooCLI(settings).dump(settings.plugins)), end="")
    else:
        job, config = make_job(settings)
        job.train(config)
        if job.trainer.is_global_zero:
            print_summary(job, settings.plugins)


def _help(settings: Settings) -> str:
    """On one screen, unlike jsonargparse's own."""
    classes = [setting for setting in settings if setting.key in ("model.class_path", "data.class_path")]
    for setting in settings:
        key, name, _ = setting
        if key in ("model.help", "data.help"):
            classes.append(Setting(key.replace("help", "class_path"), name))
        elif is_part(setting) and key.endswith(".help"):
            return entry(find(name or "GPT"))
        elif key.endswith(".help"):
            ZooCLI([*classes, setting])  # jsonargparse prints a class's options, and exits
    cli = ZooCLI(classes)
    flags = _FIRST_HELP | (_PART_HELP if cli.has_parts else {})
    flags |= {flag: text for flag, text in cli.help().items() if flag not in flags and not flag.startswith("--trainer")}
    for (flag, *others), text in _SHARED_LINES.items():
        if [other for other in others if flags.pop(other, None)]:
            flags[flag] = text
    lines = [parser().format_usage(), f"{parser().description}\n"]
    lines += [f"  {flag:29} {text}" for flag, text in (flags | _TRAINER_HELP).items()]
    if own := [entry(cls) for cls in PARTS.values() if not is_built_in(cls)]:
        lines += ["\nYour parts:", *own]
    return "\n".join(lines)
