"""The check before context parallelism: a user's parts must give on slices of a sequence what they give on all."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo.batch import PADDING
from zoo.checks.noise import FixedNoise
from zoo.checks.noisy_model import ROUNDING, noisy_copy
from zoo.components.roles import Decoder, accepts
from zoo.components.slices import Slices
from zoo.components.terms import AuxOutputs, collect
from zoo.deferred import has_deferred_weights
from zoo.errors import ZooError, locate
from zoo.kernels.collectives import all_gather_objects
from zoo.models.build import shallow_twin
from zoo.models.transformer import Transformer
from zoo.seeding import keeping_generators, seed_generators

_SLICE_LENGTH = 37  # a prime, so that no part's chunks end where a slice does
_ADVICE = (
    "A part must mix positions through zoo.attend, zoo.recur or zoo.look_back, take them from context.positions, and "
    "pass a sum over a sequence through context.sum_slices."
)


@keeping_generators()
@torch.no_grad()
def require_splittable(body: Transformer, n_slices: int) -> None:
    """Refuse a model with a part that would compute something else on a slice. Every rank must call this."""
    if not _users_modules(body):
        return
    seed_generators(0)
    is_too_large = has_deferred_weights(body) and (isinstance(body, Decoder) or type(body) is Transformer)
    model: Any = shallow_twin(body) if is_too_large else body
    net, snapshot = noisy_copy(model, (nn.Linear, nn.Embedding))
    slices = Slices(dist.new_subgroups(n_slices, backend="gloo")[0])
    for tensor in (*net.parameters(), *net.buffers()):
        dist.broadcast(tensor, group=slices.group, group_src=0)

    def call(inputs: dict[str, Tensor], split: Slices | None) -> tuple[dict[nn.Module, list[Any]], AuxOutputs]:
        outputs: dict[nn.Module, list[Any]] = defaultdict(list)  # the innermost module first
        hooks = [one.register_forward_hook(lambda m, _, y: outputs[m].append(y)) for one in {net, *_users_modules(net)}]
        snapshot.restore()
        vars(net)["_slices"] = split
        with FixedNoise(0), collect() as terms:
            net.train()(inputs["x"], **{name: value for name, value in inputs.items() if name != "x"})
        for hook in hooks:
            hook.remove()
        return outputs, terms

    for inputs in _inputs(net, n_slices):
        whole, whole_terms = call(inputs, None)
        try:
            own, own_terms = call(inputs, slices)
        except (RuntimeError, IndexError, ValueError) as error:
            raise _refusal(_names(net), f"fails on a slice of a sequence: {locate(error):.300}") from None
        for module, outputs in whole.items():
            if _on_any_rank(not all(_agree(*pair, slices) for pair in zip(own[module], outputs, strict=False))):
                raise _refusal(_names(net) if module is net else type(module).__name__, "gives other outputs on slices")
        for name, value in whole_terms.losses.items():
            if _on_any_rank(not _agree(slices.sum(own_terms.losses[name]) / n_slices, value, slices)):
                raise _refusal(_names(net), f"adds another {name!r} on slices")
        for part, value in whole_terms.totals.items():
            total = slices.join(own_terms.totals[part][None], 0).amax(0)  # a sum is the same on all of them
            if _on_any_rank(not _agree(total, value, slices)):
                raise _refusal(type(part).__name__, "accumulates another total on slices")


def _inputs(net: Any, n_slices: int) -> list[dict[str, Tensor]]:
    """Unbroken rows, and packed ones that end in padding."""
    length = n_slices * min(net.context_length // n_slices, _SLICE_LENGTH)
    is_decoder = isinstance(net, Decoder)
    plain = {"x": torch.randint(net.vocab_size, (2, length)) if is_decoder else torch.randn(2, length, net.d_model)}
    plain |= {"memory": torch.randn(2, 3, net.d_memory)} if net.d_memory else {}
    documents = (torch.arange(length) * 3 // max(length, 1)).repeat(2, 1)
    documents[0, length - length // 8 :] = PADDING
    return [plain, plain | {"documents": documents}][: 1 + accepts(net, "documents")] if length else []


def _agree(own: Any, whole: Any, slices: Slices) -> bool:
    """Whether a module's output on a slice is that slice of its whole output, or all of it if it has no positions."""
    if not (isinstance(own, Tensor) and isinstance(whole, Tensor)):
        return True
    if own.dim() > 1 and own.shape != whole.shape and own.size(1) * slices.size == whole.size(1):
        whole = slices.own(whole)
    if own.shape != whole.shape or not whole.numel():  # an unknown layout; the enclosing module is compared too
        return True
    own, whole = own.double().nan_to_num(0, 0, 0), whole.double().nan_to_num(0, 0, 0)
    return bool((own - whole).abs().max() <= ROUNDING * whole.abs().max())


def _on_any_rank(is_true: bool) -> bool:
    return any(all_gather_objects(is_true))


def _users_modules(net: nn.Module) -> list[nn.Module]:
    return [module for module in net.modules() if not type(module).__module__.startswith(("zoo.", "torch."))]


def _names(net: nn.Module) -> str:
    return " or ".join(sorted({type(module).__name__ for module in _users_modules(net)}))


def _refusal(culprit: str, fault: str) -> ZooError:
    return ZooError(f"context_parallel cannot be used: {culprit} {fault.rstrip('.')}.\n{_ADVICE}")
