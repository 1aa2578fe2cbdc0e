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
