"""Replaying a step's kernels without Python. No GPU has run this yet, so it is off unless ZOO_CUDA_GRAPHS=1."""

import os
from collections.abc import Callable

import torch
from torch import Tensor


def is_enabled(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("ZOO_CUDA_GRAPHS") == "1"


def run_and_record(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
    """Take the step once. Returns its output, and a function that takes it again on the same tensors."""
    with torch.cuda.device(device):
        main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):  # compiling and the libraries' set-up must come before the recording
            first = step()
        main.wait_stream(side)
        first.record_stream(main)
        with torch.cuda.graph(graph, stream=side):  # this runs no kernel
            output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return first, replay
