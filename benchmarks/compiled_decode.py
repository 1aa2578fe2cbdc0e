"""Greedy decoding of SmolLM2-135M at batch 1 under `--compile`, against llama.cpp and transformers in fp32.

On a GPU the baseline is transformers in bf16, with and without ZOO_CUDA_GRAPHS on our side.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import zoo
from benchmarks import llama_cpp
from benchmarks.decode import MODEL, NEW_TOKENS
from benchmarks.table import Row, show
from benchmarks.timing import python

ROUNDS = 5
PROMPT = [504]  # "The": llama-bench reads no prompt
LLAMA_FORMATS = {"float32": ["F32"], "bfloat16": ["F32", "BF16"], "int8": ["Q8_0"]}  # the fastest is the baseline

Side = Callable[[], float]  # runs once, and gives tokens per second


def timed(job: Callable[[], object]) -> Side:
    def run() -> float:
        start = time.perf_counter()
        job()
        return NEW_TOKENS / (time.perf_counter() - start)

    job()  # the warm-up
    return run


def ours(dtype: str, device: str = "cpu") -> Side:
    net = zoo.load(MODEL, dtype=dtype)[0].to(device)
    job = partial(zoo.generate, net, [PROMPT], NEW_TOKENS, temperature=0.0, compile=True)
    [new] = job()
    with torch.inference_mode():  # the eager model must find each token as likely as its own favourite
        logits = net(torch.tensor([PROMPT + new[:-1]], device=device))[0].float()
    tolerance = 0.5 if dtype == "bfloat16" else 1e-3
    torch.testing.assert_close(logits[range(NEW_TOKENS), new], logits.amax(-1), rtol=0, atol=tolerance)
    return timed(job)


def transformers(model: torch.nn.Module) -> Side:
    model.generation_config.eos_token_id = None
    prompt = torch.tensor([PROMPT], device=model.device)
    return timed(lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False).tolist())


def median_rates(sides: dict[str, Side]) -> dict[str, float]:
    """The sides take turns."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(ROUNDS)]
    return {name: median(rates[name] for rates in rounds) for name in sides}


def row(label: str, rates: dict[str, float], side: str, baseline: str) -> Row:
    theirs = f"{baseline}: {rates[baseline]:.1f} tokens/s"
    return Row(
        f"Compiled decoding, {label}", f"{rates[side]:.1f} tokens/s", theirs, f"{rates[side] / rates[baseline]:.2f}x"
    )


def on_cpu() -> list[Row]:
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sides = {dtype: ours(dtype) for dtype in LLAMA_FORMATS} | {"transformers fp32": transformers(reference)}
    with tempfile.TemporaryDirectory() as folder:
        if llama_cpp.is_installed():
            for weights in llama_cpp.FORMATS:
                llama_cpp.write(reference, Path(folder, weights), weights)
                sides[f"llama.cpp {weights}"] = partial(llama_cpp.tokens_per_second, Path(folder, weights), NEW_TOKENS)
        else:
            print("llama.cpp is left out: it needs llama-bench on the PATH, and the package gguf.", file=sys.stderr)
        rates = median_rates(sides)

    rows = []
    for dtype, formats in LLAMA_FORMATS.items():
        if llama_cpp.is_installed():
            rows.append(row(dtype, rates, dtype, max((f"llama.cpp {name}" for name in formats), key=rates.__getitem__)))
        rows.append(row(dtype, rates, dtype, "transformers fp32"))
    return rows


def on_gpu() -> list[Row]:
    baseline = transformers(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).cuda())
    rows = []
    for switch in ("0", "1"):
        with patch.dict(os.environ, ZOO_CUDA_GRAPHS=switch):
            rates = median_rates({"ours": ours("bfloat16", "cuda"), "transformers bf16": baseline})
        rows.append(row(f"bfloat16, ZOO_CUDA_GRAPHS={switch}", rates, "ours", "transformers bf16"))
    return rows


def first_call() -> list[Row]:
    """Whole commands that write two tokens: with the compiler's cache empty, with it filled, and without compiling."""
    command = ["-m", "zoo", "generate", MODEL, "--prompt=The", "--max_new_tokens=2", "--temperature=0"]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        first, second, eager = (python(*command, *flags)[0] for flags in (["--compile"], ["--compile"], []))
    return [
        Row(
            f"`zoo generate --compile`, {name} command",
            f"{seconds:.1f} s",
            f"eager: {eager:.1f} s",
            f"+{seconds - eager:.0f} s",
        )
        for name, seconds in (("first", first), ("next", second))
    ]


def measure() -> list[Row]:
    logging.disable_progress_bar()
    return on_gpu() if torch.cuda.is_available() else on_cpu() + first_call()


if __name__ == "__main__":
    show(measure())
