"""What `zoo fit` prints once training has ended: the score, a sample, and what to try next."""

import math
import shlex
import textwrap
from pathlib import Path

from zoo.inference.text import CONTROL_CHARACTER, stream
from zoo.io.loading import load
from zoo.optim.shards import is_sharded
from zoo.training.callbacks.display import figures
from zoo.training.datamodule import TextData
from zoo.training.fitting import Job


def print_summary(job: Job, was_finished: bool, plugins: list[str]) -> None:
    run, is_complete = job.run, job.step >= job.run.max_steps
    state = "This run is already finished" if was_finished else "Finished" if is_complete else "Stopped early"
    print(f"\n{state} at step {job.step}{_scores(job)}")
    if run.breaches:
        print(f"It trained despite a breach of {', '.join(run.breaches)}, so its scores may be too good.")

    prompt = "" if job.config["data"]["path"] else "def "  # the default corpus is Python
    saved = run.last if job.saves and run.last.exists() and not was_finished else run.start
    chats = job.data if isinstance(job.data, TextData) and job.data.has_conversations else None
    if not chats and (saved or not is_sharded(next(job.model.parameters()))):
        print(f"\nSample:\n{textwrap.indent(_sample(job, saved, prompt), '    ')}\n")
    if job.scratch:
        print("This was a fast_dev_run, so nothing was kept.")
        return
    print(f"Run folder: {run.folder}")
    if saved:
        command, last = ("chat", _system_flag(chats)) if chats else ("generate", ["--prompt", prompt or "The "])
        flags = [word for plugin in dict.fromkeys(plugins) for word in ("--plugin", plugin)]
        print(f"Try next:   {shlex.join(['zoo', command, str(run.folder), *flags, *last])}")
    if was_finished:
        advice = f"add --trainer.max_steps {2 * run.max_steps}" if is_complete else "leave out EarlyStopping"
        print(f"To train on, {advice}.", end=" ")
        print("To start afresh, name a new --trainer.default_root_dir or delete the folder.")
    elif saved and not job.finished:
        print("The same command goes on from here.")


def _scores(job: Job) -> str:
    scored = [row for row in job.history.rows if "val_loss" in row]
    if not scored:
        return "."
    has_start = scored[0]["step"] == 0 < scored[-1]["step"]
    return f": {figures(scored[-1])}" + (f"\nBefore training: {figures(scored[0])}" if has_start else "")


def _system_flag(data: TextData) -> list[str]:
    """A model that was always given one system prompt seems untrained without it."""
    system = data.system_prompt()
    if system and (len(system) > 200 or CONTROL_CHARACTER.search(system)):
        system = "(the system prompt of your conversations)"
    return [f"--system={system}"] if system else []


def _sample(job: Job, saved: Path | None, prompt: str) -> str:
    """About 300 bytes, or fewer from a short context, where each further token costs a whole pass."""
    net, tokenizer = load(saved) if saved else (job.model.net, job.data.tokenizer)
    assert tokenizer is not None
    count = min(math.ceil(300 * (job.data.tokens_per_byte or 1)), 5 * net.context_length)
    text = prompt + "".join(stream(net, tokenizer, f"\n\n{prompt}", count, 0.7, top_k=20, seed=0))
    return CONTROL_CHARACTER.sub("?", text).strip("\n")
