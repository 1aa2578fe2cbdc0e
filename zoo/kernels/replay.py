"""Compiling the layers of a decoding step, and replaying the step without the model's Python.

On a GPU the recording is a CUDA graph, which is off unless ZOO_CUDA_GRAPHS=1. On a CPU it lists the step's operators
and compiled graphs, with their tensors. That pays because each block's weights push the interpreter out of the
processor's cache, so that entering 30 compiled blocks the usual way takes as long as their kernels do.

All of this needs private names of torch. If one is missing, the caller catches the error and decodes uncompiled.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.torch_private import intercepting

Step = Callable[[], Tensor]

_OPTIONS = {
    "size_asserts": False,  # they repeat Dynamo's guards, in every layer of every step
    "cpp.enable_floating_point_contract_flag": "fast",  # allows fused multiply-adds
}
_thread = threading.local()  # `calls` is the list that is being recorded


def first_step(step: Step, growing: list[Tensor], device: torch.device, may_replay: bool) -> tuple[Tensor, Step]:
    """Take a step on new buffers. Returns its output, and a function that takes it again on the same tensors."""
    for buffer in growing:
        torch._dynamo.maybe_mark_dynamic(buffer, 2)  # one graph serves every capacity
    # Dynamo counts a function's graphs for all models and batch sizes together, and by default stops at 8.
    with torch._dynamo.config.patch(recompile_limit=256):
        if uses_cuda_graphs(device):
            return _record_cuda_graph(step, device)
        if device.type == "cpu" and may_replay:
            step = Replayed(step)
        return step(), step


def uses_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("ZOO_CUDA_GRAPHS") == "1"


def _record_cuda_graph(step: Step, device: torch.device) -> tuple[Tensor, Step]:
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


def failure_reason(error: BaseException) -> str:
    """Why torch.compile failed, in one line."""
    cause = getattr(error, "inner_exception", error)
    if type(cause).__name__ == "InvalidCxxCompiler":
        return "no C++ compiler was found. Install g++ or clang++, or name one in the environment variable CXX."
    what = str(cause).strip().partition("\n")[0] or type(cause).__name__
    frames = getattr(error, "real_stack", None)
    return f"{what} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else what


def compile_layer(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compile` as one graph, which a recording takes as one call."""
    compiled = torch.compile(forward, backend=_backend, fullgraph=True, dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():  # Dynamo does not run while a step is recorded
            return compiled(*args, **kwargs)

    return call


def build_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return torch._inductor.compile(graph, inputs, _OPTIONS)


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    built = build_graph(graph, inputs)
    return lambda *args: _call_and_record(built, args, {})


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


def _call_and_record(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if (calls := getattr(_thread, "calls", None)) is not None:
        calls.append(_Call(function, args, kwargs, _as_list(result)))
    return result


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


class Replayed:
    """Takes a step as usual until two in a row make the same calls, and replays those from then on.

    The step must read and write the same tensors each time. Its uncompiled code must not look at their values.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.is_settled = step, False
        self.calls: list[_Call] = []

    def __call__(self) -> Tensor:
        if self.is_settled:
            self._replay()
        else:
            self._record()
        return self.output

    def _record(self) -> None:
        before = self.calls
        self.calls = _thread.calls = []
        try:
            with intercepting(_call_and_record):
                self.output = self.step()
        finally:
            _thread.calls = None
        self.is_settled = _outline(self.calls) == _outline(before)

    def _replay(self) -> None:
        for function, args, kwargs, outputs in self.calls:
            for old, new in zip(outputs, _as_list(function(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and new is not old:
                    old.set_(new)  # the later calls hold `old`


def _outline(calls: list[_Call]) -> list[Any]:
    """The calls with their arguments. A tensor is known by the call that made it or, if none did, by its identity."""
    makers: dict[int, tuple[int, int]] = {}
    outline = []
    for number, (function, args, kwargs, outputs) in enumerate(calls):
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        outline.append((function, [makers.get(id(x), id(x)) if isinstance(x, Tensor) else x for x in leaves]))
        makers |= {id(output): (number, place) for place, output in enumerate(outputs)}
    return outline
