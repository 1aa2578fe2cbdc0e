"""Windows and packed documents against full causal attention: forward and backward in fp32, 4 heads of 64."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

import zoo
from benchmarks.table import Row, show
from benchmarks.timing import median_seconds, peak_bytes, python

CASES = {"window": "Window of 256", "documents": "Documents of 1 to 1,023 tokens"}


def packed_documents(length: int) -> Tensor:
    """The document of each token. Their lengths are drawn evenly, and so are 512 on average."""
    lengths = torch.randint(1, 1024, (length,), generator=torch.Generator().manual_seed(0))
    return torch.searchsorted(lengths.cumsum(0), torch.arange(length), right=True)[None]


def step(case: str, length: int) -> Callable[[], object]:
    q, k, v, upstream = (torch.randn(1, length, 4, 64).transpose(1, 2).requires_grad_() for _ in range(4))
    documents = packed_documents(length) if case == "documents" else None

    def run() -> object:
        context = zoo.Context.of(q[:, 0], documents=documents)
        mixed = zoo.attend(q, k, v, context, window=256 if case == "window" else None)
        return torch.autograd.grad(mixed, [q, k, v], upstream)

    return run


def added_bytes(case: str) -> int:
    """What a step at 32,768 tokens adds to the peak memory of a process that has its inputs and has warmed up."""
    step(case, 1024)()
    run = step(case, 32_768)
    before = peak_bytes()
    run()
    return peak_bytes() - before


def speed() -> list[Row]:
    full, *ours = median_seconds([step(case, 8192) for case in ("causal", *CASES)], 9)
    return [
        Row(
            f"{name} at 8,192, against causal attention",
            f"{t * 1e3:.0f} ms",
            f"{full * 1e3:.0f} ms",
            f"{full / t:.1f}x",
        )
        for name, t in zip(CASES.values(), ours, strict=True)
    ]


def memory() -> list[Row]:
    full, *ours = (int(python("-m", "benchmarks.long_context", case)[1]) / 1e6 for case in ("causal", *CASES))
    return [
        Row(f"{name} at 32,768, memory", f"{mb:,.0f} MB", f"{full:,.0f} MB", f"{mb / full:.2f}")
        for name, mb in zip(CASES.values(), ours, strict=True)
    ]


def measure() -> list[Row]:
    return [*speed(), *memory()]


if __name__ == "__main__":
    print(added_bytes(sys.argv[1])) if sys.argv[1:] else show(measure())
