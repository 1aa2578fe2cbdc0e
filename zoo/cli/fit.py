"""`zoo fit`."""

import math
import re
import shlex
import textwrap

from zoo.cli.architecture import describe_net, describe_recipe, is_part
from zoo.cli.arguments import Parser
from zoo.cli.assemble import assemble
from zoo.cli.config import Config
from zoo.cli.list import entry
from zoo.cli.settings import Setting, Settings
from zoo.errors import ZooError
from zoo.inference.text import stream
from zoo.io.loading import load
from zoo.optim.shards import is_sharded
from zoo.registry import PARTS, find, is_built_in
from zoo.training.callbacks.display import figures
from zoo.training.datamodule import TextData
from zoo.training.fitting import Job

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
        net = {} if settings.last("model.pretrained") else describe_net(settings)
        print(Config(settings).dump({"net": net} | describe_recipe(settings), settings.plugins), end="")
    else:
        job, config = assemble(settings)
        was_finished = job.finished
        job.train(config)
        if job.trainer.is_global_zero:
            _close(job, was_finished, settings.plugins)


def _help(settings: Settings) -> str:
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
    lines = [parser().format_usage(), f"{parser().description}\n"]
    lines += [f"  {flag:30}{text}" for flag, text in flags.items()]
    if own := [entry(cls) for cls in PARTS.values() if not is_built_in(cls)]:
        lines += ["\nYour parts:", *own]
    return "\n".join(lines)


def _close(job: Job, was_finished: bool, plugins: list[str]) -> None:
    run, scored = job.run, [row for row in job.history.rows if "val_loss" in row]
    is_complete = job.step >= run.max_steps
    state = "This run is already finished" if was_finished else "Finished" if is_complete else "Stopped early"
    print(f"\n{state} at step {job.step}" + (f": {figures(scored[-1])}" if scored else "."))
    if run.breaches:
        print(f"It trained despite a breach of {', '.join(run.breaches)}, so its scores may be too good.")
    prompt = "" if job.config["data"]["path"] else "def "  # the default corpus is Python
    saved = run.last if job.saves and run.last.exists() and not was_finished else run.start
    chats = isinstance(job.data, TextData) and job.data.has_conversations
    if not chats and (saved or not is_sharded(next(job.model.parameters()))):
        print(f"\nSample:\n{textwrap.indent(_sample(job, saved, prompt), '    ')}\n")
    if job.scratch:
        print("This was a fast_dev_run, so nothing was kept.")
        return
    print(f"Run folder: {run.folder}")
    if saved:
        flags = [word for plugin in dict.fromkeys(plugins) for word in ("--plugin", plugin)]
        command, last = ("chat", []) if chats else ("generate", ["--prompt", prompt or "The "])
        print(f"Try next:   {shlex.join(['zoo', command, str(run.folder), *flags, *last])}")
    if was_finished:
        advice = f"add --trainer.max_steps {2 * run.max_steps}" if is_complete else "leave out EarlyStopping"
        print(f"To train on, {advice}.", end=" ")
        print("To start afresh, name a new --trainer.default_root_dir or delete the folder.")
    elif saved and not job.finished:
        print("The same command goes on from here.")


def _sample(job: Job, saved: object, prompt: str) -> str:
    """About 300 bytes, or fewer from a short context, where each further token costs a whole pass."""
    net, tokenizer = load(str(saved)) if saved else (job.model.net, job.data.tokenizer)
    assert tokenizer is not None
    count = min(math.ceil(300 * (job.data.tokens_per_byte or 1)), 5 * net.context_length)
    text = prompt + "".join(stream(net, tokenizer, f"\n\n{prompt}", count, 0.7, top_k=20, seed=0))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text).strip("\n")  # a terminal would obey these
