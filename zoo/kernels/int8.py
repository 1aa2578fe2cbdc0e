"""Matrices stored in 8 bits, with one scale for each row. The activations keep their precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.kernels.linear import fused_matvec
from zoo.torch_private import torch_has

_MAX_FUSED_ROWS = 8  # for more, it pays to widen the weights first
_CHUNK = 2**19  # weights widened at a time, so that they stay in the processor's cache
_CAN_WRAP = torch_has("Tensor._make_wrapper_subclass", "_C.DisableTorchFunctionSubclass", "utils._pytree.tree_map_only")


def quantise(net: nn.Module) -> None:
    """Round the matrix of every projection to 8 bits, in place. An embedding tied to the head is rounded too."""
    rounded: dict[int, nn.Parameter] = {}
    for module in net.modules():
        weight = getattr(module, "weight" if isinstance(module, nn.Linear) else "in_proj_weight", None)
        if type(weight) is nn.Parameter:
            rounded[id(weight)] = nn.Parameter(Int8Matrix.of(weight.detach()), requires_grad=False)
    _replace_weights(net, rounded)


def dequantise(net: nn.Module) -> None:
    """Make each 8-bit matrix an ordinary one with the same values, in place."""
    rounded = [weight for weight in net.parameters() if isinstance(weight, Int8Matrix)]
    _replace_weights(net, {id(weight): nn.Parameter(weight.widened()) for weight in rounded})


def _replace_weights(net: nn.Module, by_id: dict[int, nn.Parameter]) -> None:
    for module in net.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, by_id.get(id(weight), weight))


class Int8Matrix(Tensor):
    """Acts as the matrix `integers * scales[:, None]`, so a part needs to know nothing of it. It cannot be changed."""

    integers: Tensor
    scales: Tensor

    def __new__(cls, integers: Tensor, scales: Tensor) -> Int8Matrix:
        return Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scales.dtype, device=scales.device)

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        self.integers, self.scales = integers, scales

    @classmethod
    def of(cls, matrix: Tensor) -> Tensor:
        """The matrix, rounded. If torch lacks what this class needs, the same values come as ordinary floats."""
        scales = matrix.abs().amax(1).clamp(min=torch.finfo(matrix.dtype).tiny) / 127
        integers = (matrix / scales[:, None]).round_().to(torch.int8)
        return cls(integers, scales) if _CAN_WRAP else integers * scales[:, None]

    def widened(self) -> Tensor:
        return self.integers * self.scales[:, None]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Products and look-ups read the integers themselves."""
        if func in (F.linear, F.embedding) and len(args) > 1 and isinstance(args[1], Int8Matrix):
            if func is F.linear:
                return _linear(*args, **kwargs or {})
            return args[1].integers[args[0]] * args[1].scales[args[0]].unsqueeze(-1)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A copy stays in 8 bits. Any other operator gets the widened matrix."""
        kwargs = kwargs or {}
        if str(func) in ("aten.detach.default", "aten.clone.default", "aten._to_copy.default"):
            scales = func(args[0].scales, **kwargs)
            with torch.inference_mode(args[0].is_inference()):  # a view must be of its base's kind
                return cls(args[0].integers.to(scales.device), scales)
        if func._schema.is_mutable and isinstance(args[0], Int8Matrix):
            raise ZooError("8-bit weights cannot be changed. Load the model in another dtype.")
        args, kwargs = torch.utils._pytree.tree_map_only(Int8Matrix, Int8Matrix.widened, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["integers", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Int8Matrix:
        return Int8Matrix(inner["integers"], inner["scales"])

    def _stable_hash_for_caching(self) -> str:
        """The key of such a matrix in the compiler's cache."""
        return f"{self!r}, {self.device}, {self.integers.stride()}"

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Matrix(shape={tuple(self.shape)}, dtype={self.dtype})"


def _linear(x: Tensor, weight: Int8Matrix, bias: Tensor | None = None) -> Tensor:
    integers = weight.integers
    if not torch.compiler.is_compiling():
        chunks = integers.split(max(1, _CHUNK // integers.size(1))) if x.is_cpu else [integers]
        y = torch.cat([F.linear(x, chunk.to(x.dtype)) for chunk in chunks], -1)
    elif x.numel() <= _MAX_FUSED_ROWS * x.size(-1):
        y = fused_matvec(x, integers)
    else:
        y = F.linear(x, integers.to(x.dtype))
    y = (y * weight.scales).to(x.dtype)
    return y if bias is None else y + bias
