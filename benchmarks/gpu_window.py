"""A window of 1,024 at 16,384 tokens against full causal attention, on one GPU: python -m benchmarks.gpu_window

Forward and backward in bf16, with 16 heads of 128. It times both paths, whatever ZOO_FLEX_ATTENTION says. Each step
builds its own block mask, which a model shares among its layers.
"""

from functools import partial
from unittest.mock import patch

import torch

import zoo
from benchmarks.table import Row, show
from benchmarks.timing import median_seconds
from zoo.kernels import flex_attention

LENGTH, WINDOW = 16_384, 1024


def measure() -> list[Row]:
    shape = 1, LENGTH, 16, 128
    q, k, v, upstream = (
        torch.randn(shape).to("cuda", torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(4)
    )

    def step(window: int | None, on_flex: bool) -> None:
        with patch.object(flex_attention, "ENABLED", on_flex):
            mixed = zoo.attend(q, k, v, zoo.Context.of(q[:, 0]), window=window)
        torch.autograd.grad(mixed, [q, k, v], upstream)
        torch.cuda.synchronize()

    full, *ours = median_seconds(
        [partial(step, None, False), partial(step, WINDOW, True), partial(step, WINDOW, False)], 21
    )
    return [
        Row(f"Window of 1,024 at 16,384, {path}", f"{t * 1e3:.2f} ms", f"{full * 1e3:.2f} ms", f"{full / t:.1f}x")
        for path, t in zip(("FlexAttention", "tiles"), ours, strict=True)
    ]


if __name__ == "__main__":
    show(measure())
