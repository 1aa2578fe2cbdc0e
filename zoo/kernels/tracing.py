"""Marks for torch.compile. Its public ones import the compiler at once, which would double `import zoo`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`."""
    return cast(F, torch._disable_dynamo(function))


def runs_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`: it is called as a graph is traced, and is no part of that graph."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def keep_graphs_whole_under_ddp() -> None:
    """The compiler would cut each graph at DDP's buckets, and so a block's into several."""
    import torch._dynamo

    torch._dynamo.config.optimize_ddp = False


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Let one graph serve every size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def allowing_many_graphs() -> Any:
    """A context. Dynamo counts a function's graphs for all models and batch sizes together, and stops at 8."""
    return torch._dynamo.config.patch(recompile_limit=256)


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. torch 2.11's own function also says so under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def must_not_branch() -> bool:
    """Whether an export, a trace or a `torch.func` transform needs one path for all sizes and values."""
    return is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def has_values(tensor: torch.Tensor) -> bool:
    """False for the meta and fake tensors with which memory and FLOPs are counted."""
    return not tensor.is_meta and not isinstance(tensor, torch._subclasses.FakeTensor)


def reason(error: BaseException) -> str:
    """Why torch.compile failed, in one line."""
    from torch._inductor.exc import InvalidCxxCompiler

    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, InvalidCxxCompiler):
        return "no C++ compiler was found. Install g++ or clang++, or name one in the environment variable CXX."
    what = str(cause).strip().partition("\n")[0] or type(cause).__name__
    frames = getattr(error, "real_stack", None)
    return f"{what} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else what
