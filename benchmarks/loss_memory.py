"""What the loss adds to a process's peak memory, at 4,096 tokens, width 384 and a vocabulary of 50,257."""

import sys

import torch
import torch.nn.functional as F

from benchmarks.table import Row, show
from benchmarks.timing import peak_bytes, python
from zoo.components.head import Head


def added_bytes(whole_logits: bool) -> int:
    head, x, targets = (
        Head(384, 50_257),
        torch.randn(4, 1024, 384, requires_grad=True),
        torch.randint(50_257, (4, 1024)),
    )
    before = peak_bytes()
    loss = (
        F.cross_entropy(F.linear(x, head.weight).flatten(0, 1), targets.flatten()) if whole_logits else head(x, targets)
    )
    loss.backward()
    return peak_bytes() - before


def measure() -> list[Row]:
    ours, plain = (int(python("-m", "benchmarks.loss_memory", side)[1]) / 1e6 for side in ("ours", "plain"))
    return [Row("Memory for the loss", f"{ours:,.0f} MB", f"{plain:,.0f} MB", f"{ours / plain:.2f}")]


if __name__ == "__main__":
    print(added_bytes(sys.argv[1] == "plain")) if sys.argv[1:] else show(measure())
