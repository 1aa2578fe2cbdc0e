"""A private name of torch may vanish in any release. So `import zoo` needs none, and a fast path asks first."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor


def torch_has(*names: str) -> bool:
    """Whether these dotted names under `torch`, such as "_C._is_tracing", all exist."""
    try:
        attrgetter(*names)(torch)
    except (AttributeError, ImportError):
        return False
    return True


def foreach(method: str, tensors: list[Tensor], *args: Any) -> Any:
    """Call a method of each tensor, in one operation if torch can. A list among `args` has an item for each tensor."""
    if operation := getattr(torch, f"_foreach_{method}", None):
        return operation(tensors, *args)
    columns = [arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args]
    return [getattr(tensor, method)(*own) for tensor, *own in zip(tensors, *columns, strict=True)]


def intercepting(run: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Inside, `run(operator, args, kwargs)` takes the place of each of torch's operators."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # skipping it would import the compiler, which is slow
            return False

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(func, args, kwargs or {})

    return Mode()
