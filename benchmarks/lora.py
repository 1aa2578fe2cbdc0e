"""A LoRA step on SmolLM2-135M against transformers with peft: rank 8 on every projection, fp32, 4 x 128 tokens."""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import torch

from benchmarks.table import Row, show
from benchmarks.timing import median_seconds, peak_bytes, python

MODEL, RANK, SCALE, SHAPE = "HuggingFaceTB/SmolLM2-135M", 8, 2, (4, 128)


def training_step(loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], optimizer: torch.optim.Optimizer):
    tokens = torch.randint(49_152, (SHAPE[0], SHAPE[1] + 1), generator=torch.Generator().manual_seed(0))

    def step() -> None:
        loss(tokens[:, :-1], tokens[:, 1:].contiguous()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours():
    import zoo
    from zoo.training import LanguageModel

    model = LanguageModel(zoo.load(MODEL)[0], lora={"rank": RANK, "scale": SCALE}, optimizer="adamw", lr=1e-4)
    return training_step(model.net, model.configure_optimizers())


def theirs():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=SCALE * RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    return training_step(lambda x, y: model(x, labels=y, shift_labels=y, use_cache=False).loss, optimizer)


def speed(rounds: int = 5) -> Row:
    steps = [ours(), theirs()]
    median_seconds(steps, 1)  # to warm up
    zoo, peft = median_seconds(steps, rounds)
    return Row("LoRA step, SmolLM2-135M", f"{zoo:.2f} s", f"{peft:.2f} s", f"{peft / zoo:.2f}x")


def memory() -> Row:
    zoo, peft = (int(python("-m", "benchmarks.lora", side)[1]) / 1e6 for side in ("ours", "theirs"))
    return Row("LoRA peak memory", f"{zoo:,.0f} MB", f"{peft:,.0f} MB", f"{zoo / peft:.2f}")


def measure() -> list[Row]:
    if not find_spec("peft"):
        print("LoRA is left out. For it, install the extra: pip install -e '.[bench]'", file=sys.stderr)
        return []
    return [speed(), memory()]


if __name__ == "__main__":
    if sys.argv[1:]:
        median_seconds([ours() if sys.argv[1] == "ours" else theirs()], 2)
        print(peak_bytes())
    else:
        show(measure())
