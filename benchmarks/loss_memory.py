"""What the loss adds to a process's peak memory, at 4,096 tokens, width 384 and a vocabulary of 50,257."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.table import Row, show
from benchmarks.timing import peak_bytes, python
from zoo.components.head import Head


def added_bytes(side: str) -> int:
    head = Head(384, 50_257)
    x, targets = torch.randn(4, 1024, 384, requires_grad=True), torch.randint(50_257, (4, 1024))
    if side == "compiled":  # the compiler's own memory is not the loss's
        head.compile(fullgraph=True)
        head(x, targets).backward()
        head.zero_grad()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    plain = side == "plain"
    loss = F.cross_entropy(F.linear(x, head.weight).flatten(0, 1), targets.flatten()) if plain else head(x, targets)
    loss.backward()
    return peak_bytes() - before


def measure() -> list[Row]:
    sides = ("eager", "compiled", "plain")
    *ours, plain = (int(python("-m", "benchmarks.loss_memory", side)[1]) / 1e6 for side in sides)
    return [
        Row(f"Memory for the loss, {side}", f"{size:,.0f} MB", f"{plain:,.0f} MB", f"{size / plain:.2f}")
        for side, size in zip(sides, ours, strict=False)
    ]


if __name__ == "__main__":
    print(added_bytes(sys.argv[1])) if sys.argv[1:] else show(measure())
