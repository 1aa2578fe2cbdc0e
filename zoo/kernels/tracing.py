"""What torch is doing around a call: compiling, exporting, transforming or autocasting.

The compiler's public marks import it at once, which would double the time of `import zoo`. So private ones stand in.
Each function here also works if its private name is missing.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from zoo.torch_private import torch_has

F = TypeVar("F", bound=Callable[..., Any])

# Constants, since the functions that read them are traced by the compiler or run in every layer.
_HAS_EXPORT_FLAG = torch_has("compiler._is_exporting_flag")
_SEES_TRANSFORMS = torch_has("_C._are_functorch_transforms_active")
_SEES_MODES = torch_has("_C._is_tracing", "_C._len_torch_dispatch_stack", "autograd.forward_ad._current_level")


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`."""
    return cast(F, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function))


def runs_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`: it is called as a graph is traced, and is no part of that graph."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@runs_while_tracing
def cuda_capability(device: torch.device) -> int:
    """The major number: 7 for a T4, 8 for Ampere and Ada, 9 for Hopper, 10 for a B200. 0 for AMD's cards."""
    return 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


def keep_graphs_whole_under_ddp() -> None:
    """The compiler would cut each graph at DDP's buckets, which would split a block's graph into several."""
    if torch_has("_dynamo.config.optimize_ddp"):
        torch._dynamo.config.optimize_ddp = False


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, or as what `torch.compile(module)` returns."""
    return getattr(module, "_compiled_call_impl", None) is not None or "_orig_mod" in dict(module.named_children())


def forced_eager() -> AbstractContextManager:
    """Inside, compiled code runs uncompiled. Its graphs stay as they are."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def is_forced_eager() -> bool:
    """Whether this is inside `forced_eager`, or torch gives no way to tell."""
    if torch.compiler.is_compiling() or "torch._dynamo" not in sys.modules:
        return False
    return not torch_has("_dynamo.eval_frame._stance") or torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_in_backward() -> bool:
    return ModuleTracker().is_bw


@contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    """For work beside a model's own: it takes no gradient and uses up no random numbers.

    Autocast's cache is off, or the model would later get a weight that was cast here, without its gradient.
    """
    was_caching = torch.is_autocast_cache_enabled()
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad(), generators:
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def recompute_with_the_same_graphs() -> None:
    """Run the oldest graph that fits. A newer may save other tensors than the first pass (pytorch/pytorch#166926)."""
    if torch_has("_C._dynamo.eval_frame._set_lru_cache"):
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. torch 2.11's own function also says so under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def must_not_branch() -> bool:
    """Whether an export, a trace or a `torch.func` transform needs one path for all sizes and values."""
    is_transformed = _SEES_TRANSFORMS and torch._C._are_functorch_transforms_active()
    return is_exporting() or torch.jit.is_tracing() or is_transformed


def planned_device(tensor: Tensor) -> str | None:
    """For a fake tensor of `zoo plan`, the type of device that it stands for. None for any other tensor.

    Only for these may a kernel take a shortcut that gives other values. An export would keep it in its graph.
    """
    mode = None if torch.compiler.is_compiling() else getattr(tensor, "fake_mode", None)
    return getattr(mode, "planned_device", None)


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors with which memory and FLOPs are counted."""
    return not tensor.is_meta and not hasattr(tensor, "fake_mode")


def eager_on_cpu(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are dense CPU tensors, all fp32 or all bf16, and nothing traces or transforms the call."""
    if (
        torch.compiler.is_compiling()
        or not (_SEES_TRANSFORMS and _SEES_MODES)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()  # fake tensors, FLOP counters
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    for tensor in (x, *others):
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.is_cpu
            and tensor.dtype is x.dtype
            and tensor.layout is torch.strided
            and not tensor.is_nested
        ):
            return False
    if torch.is_autocast_enabled("cpu"):  # then only if autocast would leave the tensors as they are
        return x.dtype is torch.get_autocast_dtype("cpu") is torch.bfloat16
    return x.dtype in (torch.float32, torch.bfloat16)


def is_decoding_on_cpu(x: Tensor) -> bool:
    """Whether this is compiled inference on a CPU, where products written as sums make one kernel of a block."""
    if not (torch.compiler.is_compiling() and x.is_cpu):
        return False
    return not (torch.is_grad_enabled() or is_exporting() or torch.is_autocast_enabled("cpu"))


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a product would read `x`, for kernels that autocast does not know."""
    is_recast = not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_recast else x.dtype


def no_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
