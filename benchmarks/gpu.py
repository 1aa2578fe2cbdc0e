"""`zoo fit --config gpt2_124m.yaml` on one GPU, against a plain GPT-2 under `torch.compile` with fused AdamW.

python -m benchmarks.gpu

Both take the preset's batch and micro-batch in bf16. The text is the default corpus as bytes, which needs no network;
the vocabulary keeps its 50,304 rows.
"""

import csv
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import yaml

from benchmarks.plain_gpt import PlainGPT
from benchmarks.table import Row, show
from benchmarks.timing import python

STEPS, WARMUP = 9, 2
PRESET = Path(__file__).parents[1] / "configs/gpt2_124m.yaml"


def ours() -> tuple[float, float]:
    """Tokens per second and MFU, as the run logs them."""
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--config={PRESET}", "--data.tokenizer=bytes", "--trainer.devices=1", f"--trainer.max_steps={STEPS}"]
        flags += ["--trainer.log_every_n_steps=1", "--trainer.limit_val_batches=0"]
        python("-m", "zoo", "fit", *flags, f"--trainer.default_root_dir={run}")
        with Path(run, "metrics.csv").open() as file:
            rows = list(csv.DictReader(file))[WARMUP:]
    return median(float(row["tokens_per_second"]) for row in rows), median(float(row["mfu"] or "nan") for row in rows)


def plain() -> float:
    sizes = yaml.safe_load(PRESET.read_text())["data"]
    micro, turns = sizes["micro_batch_size"], sizes["global_batch_size"] // sizes["micro_batch_size"]
    net = PlainGPT(50_304, width=768, heads=12, depth=12, context=1024, bias=True).cuda()
    optimizer, compiled, times = net.adamw(6e-5, (0.9, 0.95)), torch.compile(net), []
    for _ in range(STEPS):
        started = time.perf_counter()
        for windows in torch.randint(50_257, (turns, micro, 1025), device="cuda"):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(windows.clone()) / turns
            loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return turns * micro * 1024 / median(times[WARMUP:])


def measure() -> list[Row]:
    (speed, mfu), baseline = ours(), plain()
    cells = (f"{rate:,.0f} tokens/s, MFU {mfu * rate / speed:.1%}" for rate in (speed, baseline))
    return [Row("GPT-2 124M", *cells, f"{speed / baseline:.2f}x")]


if __name__ == "__main__":
    show(measure())
