"""What a model costs to run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Size, nn

from zoo.components.cache import KVCache
from zoo.components.experts import MixtureOfExperts
from zoo.components.roles import Attention, Decoder, MemoryAttention
from zoo.models.caching import decodes_from_cache
from zoo.models.gpt import GPT
from zoo.models.layer_embeddings import LayerEmbeddings
from zoo.registry import Part, is_built_in


def parameter_counts(net: nn.Module) -> tuple[int, int]:
    """All parameters, and the active ones: all but those of the experts that a token leaves unused."""
    total = sum(parameter.numel() for parameter in net.parameters() if not nn.parameter.is_lazy(parameter))
    return total, total - sum(part.idle_parameters() for part in net.modules() if isinstance(part, MixtureOfExperts))


def flops_per_token(net: nn.Module, seq_len: int) -> float:
    """Forward and backward, counted as in the PaLM paper: 6 per weight, and attention as if it had no mask.

    A part that implements `flops` gives its own count. This runs nothing, so it suits a model of any size.
    """
    if not isinstance(net, GPT):
        return 3 * forward_flops(net, seq_len, d_model=0)
    d_model = net.embedding.embedding_dim
    embeddings = [child for child in net.children() if isinstance(child, LayerEmbeddings)]
    return 3 * sum(forward_flops(module, seq_len, d_model) for module in (*embeddings, *net.layers(), net.head))


def forward_flops(module: nn.Module, seq_len: int, d_model: int) -> float:
    if isinstance(module, Part) and (stated := module.flops(seq_len)) is not None:
        return stated
    if isinstance(module, nn.Embedding):  # a look-up multiplies nothing
        return 0
    own = 2 * sum(parameter.numel() for parameter in module.parameters(recurse=False))
    scores = 4 * d_model * seq_len if isinstance(module, Attention | MemoryAttention) else 0
    return own + scores + sum(forward_flops(child, seq_len, d_model) for child in module.children())


def traced_flops_per_token(
    net: nn.Module, seq_len: int, forward: Callable[[], object], rows: int = 1, teachers: Iterable[nn.Module] = ()
) -> float:
    """By the convention of `flops_per_token`, but from torch's count of what `forward` does with so many sequences.

    So it also covers what the weights do not show: a layer that is applied twice, or an objective's further heads.
    A part that implements `flops` still gives its own count. The `teachers` have no backward pass.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(display=False, custom_mapping={cpu_attention: _attention_flops})
    corrections: list[float] = []
    of_teachers: list[float] = []
    starts: list[float] = []  # the total when each running module of a teacher began

    def total() -> float:
        return counter.get_total_flops() + sum(corrections)

    def before(part: Part, args: Any) -> None:
        n_sequences = len(args[0]) if args and getattr(args[0], "ndim", 0) > 2 else rows
        corrections.append(counter.get_total_flops() + n_sequences * seq_len * (part.flops(seq_len) or 0))

    def after(part: Part, args: Any, output: Any) -> None:
        corrections.append(-counter.get_total_flops())

    def after_teacher(module: nn.Module, args: Any, output: Any) -> None:
        """An objective may call a teacher's head on its own. Within the teacher's call, it is counted with that."""
        spent = total() - starts.pop()
        of_teachers.append(0 if starts else spent)

    with ExitStack() as hooks, torch.no_grad(), counter:
        for part in {part for part, is_stated in _parts(net, seq_len) if is_stated}:
            hooks.enter_context(part.register_forward_pre_hook(before))
            hooks.enter_context(part.register_forward_hook(after))
        for module in (module for teacher in teachers for module in (teacher, *teacher.children())):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(total()), prepend=True))
            hooks.enter_context(module.register_forward_hook(after_teacher))
        forward()
    return (3 * total() - 2 * sum(of_teachers)) / (rows * seq_len)


def unstated_parts(module: nn.Module, seq_len: int) -> set[str]:
    """The user's parts that state no `flops`. Of these, torch counts only products, convolutions and attention."""
    classes = {type(part) for part, is_stated in _parts(module, seq_len) if not is_stated}
    return {cls.__name__ for cls in classes if not is_built_in(cls)}


def _parts(module: nn.Module, seq_len: int) -> Iterator[tuple[Part, bool]]:
    """Each part, and whether it states its `flops`. Those inside a part that does are left out."""
    # A method that the user's class only inherits knows nothing of what that class adds.
    is_own = is_built_in(type(module)) or "flops" in vars(type(module))
    is_stated = isinstance(module, Part) and is_own and module.flops(seq_len) is not None
    if isinstance(module, Part):
        yield module, is_stated
    for child in () if is_stated else module.children():
        yield from _parts(child, seq_len)


def _attention_flops(q: Size, k: Size, v: Size, *_: Any, **__: Any) -> int:
    """Torch's counter has no formula for the CPU's fused attention, and would count it as free."""
    batch, heads, n_queries, head_dim = q
    return 2 * batch * heads * n_queries * k[2] * (head_dim + v[3])


@torch.no_grad()
def cache_bytes(net: Decoder) -> tuple[int, int] | None:
    """What one sequence's cache takes for each token, and whatever its length. None if it has no usable cache."""
    if not decodes_from_cache(net):
        return None
    one, two = KVCache(1), KVCache(2)
    for cache in (one, two):
        net(torch.zeros(1, 1, dtype=torch.int64), cache=cache)
    per_token = two.nbytes - one.nbytes
    return per_token, one.nbytes - per_token
