"""nanoGPT's CPU recipe, whose time as a whole process is the unit N. Prints `seconds,val_loss` as it goes.

python -m benchmarks.nanogpt TOKENS.npz
"""

import math
import sys
import time

import numpy as np
import torch
from torch import Tensor

from benchmarks.plain_gpt import PlainGPT

STEPS, WARMUP, BATCH, CONTEXT = 2000, 100, 12, 64


def rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


@torch.no_grad()
def score(net: PlainGPT, windows: Tensor) -> float:
    return sum(net(batch).item() * len(batch) for batch in windows.split(48)) / len(windows)


def main(path: str) -> None:
    torch.manual_seed(0)
    splits = np.load(path)
    vocabulary = np.union1d(splits["train"], splits["val"])
    train, val = (torch.from_numpy(vocabulary.searchsorted(splits[name])) for name in ("train", "val"))
    train, val = train.unfold(0, CONTEXT + 1, 1), val.unfold(0, CONTEXT + 1, CONTEXT)
    net = PlainGPT(len(vocabulary), width=128, heads=4, depth=4, context=CONTEXT, bias=False)
    optimizer, started = net.adamw(1e-3, (0.9, 0.99)), time.perf_counter()
    for step in range(STEPS):
        if step and step % 250 == 0:  # an estimate from about 20 batches
            print(f"{time.perf_counter() - started},{score(net, val[:: math.ceil(len(val) / (20 * BATCH))])}")
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        net(train[torch.randint(len(train), (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"{time.perf_counter() - started},{score(net, val)}")


if __name__ == "__main__":
    main(sys.argv[1])
