"""Weights that take no memory: each holds a recipe for its values, which is followed whenever they are read.

A recipe is a place in a file, or the operations that a constructor ran, with the state of the random generator. So a
deferred model has exactly the weights of an ordinary one, and works like one, while memory holds one weight at a time.
"""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo.errors import ZooError
from zoo.hardware import return_freed_memory
from zoo.torch_private import intercepting, torch_has

LARGE = 2**16  # values; a smaller tensor is not worth deferring
_VERY_LARGE = 2**20  # values; from here on, freed memory must go back to the system
_CAN_DEFER = torch_has(
    "Tensor._make_wrapper_subclass",
    "_C._DisableTorchDispatch",
    "_C.TensorBase",
    "ops.aten._neg_view.default._schema",
    "utils._python_dispatch.TorchDispatchMode",
    "utils._pytree.tree_leaves",
    "utils._pytree.tree_map_only",
)

_aten = torch.ops.aten
_FACTORIES = {_aten.empty, _aten.zeros, _aten.ones, _aten.full, _aten.rand, _aten.randn}
_COPYING = {"aten.clone", "aten._to_copy", "aten.empty_like"}  # by name, since one is private
_OVERWRITING = {_aten.normal_, _aten.uniform_, _aten.zero_, _aten.fill_, _aten.copy_}
_RESHAPING = {_aten.t_, _aten.transpose_, _aten.squeeze_, _aten.unsqueeze_, _aten.detach_}
_REINTERPRETING = {"aten.view.dtype", "aten.view_as_complex.default", "aten._neg_view.default"}
_thread = threading.local()
_generator_lock = threading.RLock()


@contextmanager
def defer_weights() -> Iterator[None]:
    """Build or load a model without the memory for its weights. Under FSDP2, a rank then holds only its shards.

    Example:
        with zoo.defer_weights():
            net, tokenizer = zoo.load("HuggingFaceTB/SmolLM2-135M")
    """
    if not _CAN_DEFER:
        warnings.warn(f"torch {torch.__version__} cannot defer weights, so memory holds the whole model.", stacklevel=3)
        yield
        return
    with _deferring(True), intercepting(_defer_new_tensor), _KeepValuesAssignedToData():
        yield


def is_deferring() -> bool:
    return getattr(_thread, "is_deferring", False)


def in_memory(tensor: Tensor) -> Tensor:
    """The values of a deferred tensor, made now. Any other tensor passes through."""
    return tensor.make() if isinstance(tensor, Deferred) else tensor


def all_in_memory(nested: Any) -> Any:
    """`in_memory` for each tensor in nested lists and dicts. If none is deferred, they are not copied."""
    has_deferred = _CAN_DEFER and any(isinstance(tensor, Deferred) for tensor in _tensors_in(nested))
    return _map(Deferred, Deferred.make, nested) if has_deferred else nested


def from_rows(shape: Sequence[int], dtype: torch.dtype, read: Callable[[int, int], Tensor]) -> Tensor:
    """A deferred tensor whose rows from `first` up to `end` are `read(first, end)`, which gives a new tensor."""
    if not _CAN_DEFER:
        return read(0, shape[0])
    width = math.prod(shape[1:]) or 1

    def start(first: int, end: int) -> Tensor:
        return read(first // width, -(-end // width)).reshape(-1)[first % width :][: end - first]

    return Deferred.of(shape, dtype, start, is_weight=True)


def standing_for(tensor: Any) -> Any:
    """A deferred stand-in for a large tensor that will not change, such as one that is mapped from a file."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.numel() < LARGE or not tensor.is_cpu:
        return tensor
    return from_rows(tensor.shape, tensor.dtype, lambda first, end: tensor.detach()[first:end].clone())


def edit(tensor: Tensor, change: Callable[[Tensor], object]) -> None:
    """Apply a change in place, or add it to a deferred tensor's recipe."""
    if isinstance(tensor, Deferred) and tensor.memory.values is None:
        tensor.add_edit(_Call(change, (), {}, None))
    else:
        change(in_memory(tensor))


def has_deferred_weights(model: nn.Module) -> bool:
    return any(isinstance(weight, Deferred) for weight in model.parameters())


def replace_parameters(model: nn.Module, make: Callable[[Any], Tensor]) -> None:
    """Put `make(parameter)` in each one's place, unless that is the parameter itself. Tied weights stay tied."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = old if (new := make(old)) is old else nn.Parameter(new, old.requires_grad)
            if made[old] is not old:
                setattr(module, name, made[old])


def materialise(model: nn.Module, parameters: bool = True) -> None:
    """Make a deferred model an ordinary one, or only its buffers and other tensors."""
    if parameters:
        replace_parameters(model, in_memory)
    for module in model.modules():
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, Deferred):
                setattr(module, name, value.make())


class _Call(NamedTuple):
    """An operation that can be run again."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: Tensor | None

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        state = (kwargs.get("generator") or torch.default_generator).get_state() if is_random else None
        args, kwargs = _map(Tensor, _snapshot, (args, kwargs))
        return cls(function, tuple(args), kwargs, state)

    @property
    def is_drawn(self) -> bool:
        tensors = _tensors_in(self.args, self.kwargs)
        return self.random_state is not None or any(not isinstance(x, Deferred) or x.is_drawn for x in tensors)

    def run(self, *target: Tensor) -> Any:
        args, kwargs = all_in_memory((self.args, self.kwargs))
        if self.random_state is None:
            return self.function(*target, *args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        with _generator_lock:
            before = generator.get_state()
            generator.set_state(self.random_state)
            try:
                return self.function(*target, *args, **kwargs)
            finally:
                generator.set_state(before)


class _View(NamedTuple):
    """Where a tensor lies in its memory."""

    shape: Sequence[int]
    stride: Sequence[int]
    first: int

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.first + (last + 1 if math.prod(self.shape) else 0)


@dataclass
class _Memory:
    """What a deferred tensor shares with its views: the recipe for a flat array of numbers."""

    size: int
    dtype: torch.dtype
    start: Callable[[int, int], Tensor] | None  # gives a range of the numbers before any edit; None if they are unset
    edits: tuple[tuple[_View, _Call], ...] = ()
    is_drawn: bool = False  # whether its values may differ between processes, as random ones do
    is_weight: bool = False  # only a weight is made anew at each use; any other tensor keeps its values
    values: Tensor | None = None  # once they are kept, the recipe is no longer used

    def make(self, first: int, end: int) -> Tensor:
        if self.values is not None:
            return self.values[first:end]
        with _deferring(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self.start is not None and not self.edits:
                return self.start(first, end)
            values = self.start(0, self.size) if self.start else torch.empty(self.size, dtype=self.dtype, device="cpu")
            only_copies = all(call.function is _aten.copy_.default for _, call in self.edits)
            for view, call in self.edits:
                if not only_copies or (view.first < end and first < view.end):
                    call.run(values.as_strided(view.shape, view.stride, values.storage_offset() + view.first))
            return values[first:end]

    def keep(self) -> None:
        self.values, self.start, self.edits, self.is_drawn = self.make(0, self.size), None, (), True


class Deferred(Tensor):
    """A tensor on the CPU that makes its values for each operation that reads them, and records each that writes.

    A write that cannot be recorded, such as one that copies a large ordinary tensor, makes it keep its values.
    """

    memory: _Memory
    __torch_function__ = nn.Parameter.__torch_function__  # which turns it off

    def __new__(cls, memory: _Memory, view: _View) -> Self:
        options: dict[str, Any] = {"strides": view.stride, "storage_offset": view.first, "dtype": memory.dtype}
        self = Tensor._make_wrapper_subclass(cls, view.shape, device=torch.device("cpu"), **options)
        self.memory = memory
        return self

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, start: Any = None, **flags: Any) -> Self:
        if math.prod(shape) >= _VERY_LARGE:
            return_freed_memory()
        view = _view_of(torch.empty(shape, device="meta"))
        return cls(_Memory(math.prod(shape), dtype, start, **flags), view)

    @property
    def is_drawn(self) -> bool:
        return self.memory.is_drawn

    def make(self) -> Tensor:
        memory, view = self.memory, _view_of(self)
        if not (memory.is_weight or is_deferring()) and memory.values is None:
            memory.keep()
        return memory.make(view.first, view.end).as_strided(view.shape, view.stride)

    def kept(self) -> Tensor:
        """The values, which it keeps from now on, so that they may be written to."""
        self.memory.keep()
        return self.make()

    def add_edit(self, call: _Call) -> None:
        memory = self.memory
        is_whole = self.numel() == memory.size and self.is_contiguous()
        if is_whole and getattr(call.function, "overloadpacket", None) in _OVERWRITING:
            memory.start, memory.edits, memory.is_drawn = None, (), False
        memory.is_drawn |= call.is_drawn
        source = call.args[0] if call.function is _aten.copy_.default else None
        if is_whole and isinstance(source, Deferred) and source.shape == self.shape and source.is_contiguous():
            dtype = self.dtype  # such a copy can be made in part, as a rank needs its shard
            memory.start = lambda first, end: in_memory(source.view(-1)[first:end]).to(dtype)
        else:
            memory.edits += ((_view_of(self), call),)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # under torch.inference_mode
            return result
        if isinstance(first, Deferred) and (result := first._without_values(func, args[1:], kwargs)) is not None:
            return result
        for tensor in _written_by(func, args, kwargs):
            if isinstance(tensor, Deferred):
                tensor.memory.keep()
        is_recorded = is_deferring() and torch.Tag.pointwise in func.tags and not func._schema.is_mutable
        call = _Call.of(func, args, kwargs) if is_recorded and _can_record(args, kwargs) else None
        args, kwargs = all_in_memory((args, kwargs))
        result = func(*args, **kwargs)
        return result if call is None else _deferred_result(result, call)

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation on this tensor, or None if it needs the values."""
        kind, is_kept = func.overloadpacket, self.memory.values is not None
        if kind is _aten.new_empty:
            return func(torch.empty(0, dtype=self.dtype), *args, **kwargs)
        if kind in _RESHAPING:
            with torch._C._DisableTorchDispatch():
                return func(self, *args, **kwargs)
        if func is _aten.set_.source_Tensor:  # as torch's parametrizations do
            self.data = args[0]
            return self
        if torch.Tag.inplace_view in func.tags:
            raise ZooError(f"A weight that is built for FSDP2 cannot take {kind.__name__}. Make a new tensor instead.")
        if func.is_view and (kind is _aten.detach or not is_kept) and str(func) not in _REINTERPRETING:
            whole = torch.empty(self.memory.size, dtype=self.dtype, device="meta")
            views = func(whole.as_strided(*_view_of(self)), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):
                return _map(Tensor, lambda view: Deferred(self.memory, _view_of(view)), views)
        if is_kept or not _can_record(args, kwargs):
            return None
        is_row_major = self.is_contiguous() or kwargs.get("memory_format") is torch.contiguous_format
        if str(kind) in _COPYING and self.numel() >= LARGE and is_row_major and _is_plain(kwargs):
            copy = Deferred.of(self.shape, kwargs.get("dtype") or self.dtype)
            return copy if kind is _aten.empty_like else copy.copy_(self)
        if [tensor is self for tensor in _written_by(func, (self, *args), kwargs)] == [True] and not func.is_view:
            self.add_edit(call := _Call.of(func, args, kwargs))
            if call.random_state is not None:  # the generator must move on as it would have
                args, kwargs = all_in_memory((args, kwargs))
                func(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype), *args, **kwargs)
            return self
        return None

    @property
    def _is_param(self) -> bool:
        return vars(self).get("is_parameter", False)

    @_is_param.setter
    def _is_param(self, is_parameter: bool) -> None:  # set by nn.Parameter
        vars(self)["is_parameter"] = self.memory.is_weight = is_parameter

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not new.is_cpu:
            raise ZooError("Deferred weights cannot be moved to a device. Train them with zoo's fit or FSDP2Strategy.")
        if not isinstance(new, Deferred):
            new = Deferred.of(new.shape, new.dtype, values=new.detach().contiguous().view(-1), is_drawn=True)
        new.memory.is_weight |= self.memory.is_weight
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self.memory = new.memory

    def numpy(self, *, force: bool = False) -> Any:
        return self.kept().numpy(force=force)

    def data_ptr(self) -> int:
        return self.kept().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.kept().untyped_storage()

    def share_memory_(self) -> Self:
        self.kept().share_memory_()
        return self

    def tolist(self) -> Any:
        return self.make().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = _snapshot(self)
        return memo.setdefault(id(self), nn.Parameter(copy, self.requires_grad) if self._is_param else copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.make(), self.requires_grad) if self._is_param else self.make()
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"


def _defer_new_tensor(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator. If it creates a large tensor, as `torch.empty` and `torch.randn` do, that is deferred."""
    if not (is_deferring() and func.overloadpacket in _FACTORIES and _is_plain(kwargs)) or "out" in kwargs:
        return func(*args, **kwargs)
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    if func.overloadpacket is _aten.empty and dtype.is_floating_point and math.prod(args[0]) >= LARGE:
        return Deferred.of(args[0], dtype)
    call = _Call.of(func, args, kwargs)
    result = func(*args, **kwargs)
    return _deferred_result(result, call._replace(kwargs=call.kwargs | {"dtype": result.dtype}))


class _KeepValuesAssignedToData(TorchFunctionMode):
    """`ordinary.data = deferred` bypasses the dispatcher, and would leave a tensor with no memory behind it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__set__" and not isinstance(args[0], Deferred):
            args = _map(Deferred, Deferred.kept, args)
        return func(*args, **kwargs or {})


@contextmanager
def _deferring(is_on: bool) -> Iterator[None]:
    before, _thread.is_deferring = is_deferring(), is_on
    try:
        yield
    finally:
        _thread.is_deferring = before


def _deferred_result(result: Any, call: _Call) -> Any:
    """Replace a large result with a deferred tensor that repeats the call."""
    is_large = type(result) is Tensor and result.numel() >= LARGE
    if not (is_large and result.is_floating_point() and result.is_contiguous()):
        return result
    return Deferred.of(result.shape, result.dtype, lambda a, b: call.run().view(-1)[a:b], is_drawn=call.is_drawn)


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that later writes to the tensor leave as it is."""
    if isinstance(tensor, Deferred) and tensor.memory.values is None:
        return Deferred(replace(tensor.memory, is_weight=True), _view_of(tensor))
    return in_memory(tensor).detach().clone()


def _can_record(*arguments: Any) -> bool:
    """Whether a recipe could hold these arguments in little memory."""
    tensors = _tensors_in(*arguments)
    return all(x.numel() < LARGE or (isinstance(x, Deferred) and x.memory.values is None) for x in tensors)


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether these options make a dense, row-major tensor of floats on the CPU."""
    is_real = (options.get("dtype") or torch.float32).is_floating_point
    is_dense = is_real and options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    is_row_major = options.get("memory_format") in (None, torch.contiguous_format, torch.preserve_format)
    return is_dense and is_row_major and torch.device(options.get("device") or "cpu").type == "cpu"


def _written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operation writes to, or gives a view of."""
    known = func._schema.arguments
    given = {argument.name: value for argument, value in zip(known, args, strict=False)} | kwargs
    return _tensors_in([given.get(argument.name) for argument in known if argument.alias_info])


def _tensors_in(*arguments: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _map(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, nested)


def _view_of(tensor: Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
