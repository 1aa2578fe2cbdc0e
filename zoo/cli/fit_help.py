"""`zoo fit --help`, on one screen."""

from zoo.cli.architecture import is_part
from zoo.cli.arguments import Parser
from zoo.cli.config import Config
from zoo.cli.list import entry
from zoo.cli.settings import Setting, Settings
from zoo.registry import PARTS, find, is_built_in

_FIRST_HELP = {
    "--config": "A YAML file or a preset's name. Later files and flags override earlier ones.",
    "--plugin": "A file or module that registers your parts.",
    "--print_config": "Print every setting.",
    "--model.net.*": "The architecture; block.norm, block.attn and block.mlp choose parts. See `zoo list`.",
    "--model.optimizer": "muon (the default), adamw or another of `zoo list`; --model.optimizer.* for its options.",
    "--model.schedule, .objective": "WarmupStableDecay and NextToken by default; chosen likewise.",
}
_SHARED_LINES = {  # a flag -> another that its line also covers, and that line
    "--save_every_steps": ("--save_every_minutes", "Steps between saves. --save_every_minutes is 10 by default."),
    "--model.lr_scales": ("--model.decay_scales", 'Factors by pattern: {"blocks.0.*": 0.5}. Likewise .decay_scales.'),
    "--data.field": ("--data.conversations", "The rows' field with the text. .conversations says if rows are chats."),
}
_TRAINER_HELP = {
    "--trainer.max_steps": "Optimizer steps in the run.",
    "--trainer.val_check_interval": "Optimizer steps between validations.",
    "--trainer.default_root_dir": "The run folder; by default one under runs/.",
    "--trainer.devices": "How many devices to train on.",
    "--trainer.strategy": "ddp or fsdp2.",
    "--trainer.precision": "By default bf16-mixed where that is native, and else 32-true.",
    "--trainer.*": "Any other option of Lightning's Trainer; --print_config lists them.",
}


def help_text(parser: Parser, settings: Settings) -> str:
    for setting in settings:
        key, name, _ = setting
        if is_part(setting) and key.endswith(".help"):
            return entry(find(name or "GPT"))
        if key.endswith(".help"):
            Config([Setting(key, name)])  # jsonargparse prints a Lightning class's options, and exits
    flags = _FIRST_HELP | {flag: text for flag, text in Config([]).help().items() if not flag.startswith("--trainer")}
    flags |= {"--seed_everything": "Decides the initial weights, the batches and dropout."}
    for flag, (other, text) in _SHARED_LINES.items():
        del flags[other]
        flags[flag] = text
    flags |= _TRAINER_HELP
    lines = [parser.format_usage(), f"{parser.description}\n"]
    lines += [f"  {flag:30}{text}" for flag, text in flags.items()]
    if own := [entry(cls) for cls in PARTS.values() if not is_built_in(cls)]:
        lines += ["\nYour parts:", *own]
    return "\n".join(lines)
