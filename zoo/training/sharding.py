"""Putting a model onto a mesh: FSDP2's units, spread experts and split sequences. No step needs all of its weights."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo.components.context import Context
from zoo.components.experts import MixtureOfExperts, SpreadExperts
from zoo.components.roles import Block, Decoder
from zoo.components.slices import Slices
from zoo.deferred import Deferred, in_memory, materialise, replace_parameters
from zoo.errors import ZooError
from zoo.kernels.tracing import has_values
from zoo.models.lora import adapt_within
from zoo.models.transformer import Transformer
from zoo.optim.shards import local, own_rows
from zoo.training.mesh import Mesh


class Root(nn.Module):
    """FSDP2's outermost unit. Lightning runs each step inside its `forward`, so a step can read any of its weights."""

    def __init__(self, module: nn.Module, experts: list[SpreadExperts]) -> None:
        super().__init__()
        self.module, self.experts = module, nn.ModuleList(experts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """With no arguments, it only lets FSDP2 set itself up."""
        return self.module(*args, **kwargs) if args or kwargs else None


def require_fits_mesh(module: nn.Module, mesh: Mesh) -> None:
    """Refuse expert or context parallelism that this model cannot be split for."""
    layers, spread = _expert_layers(module), mesh.expert_parallel
    if spread > 1 and not layers:
        raise ZooError("trainer.strategy.expert_parallel needs a model with a zoo.MixtureOfExperts.")
    for layer in layers:
        if layer.n_experts % spread:
            raise ZooError(f"trainer.strategy.expert_parallel ({spread}) must divide n_experts ({layer.n_experts}).")
    owners = Counter(weight for layer in layers for stack in layer.stacks() for weight in stack.parameters())
    if spread > 1 and max(owners.values()) > 1:
        raise ZooError("trainer.strategy.expert_parallel cannot spread experts that several layers share.")
    if mesh.context_parallel > 1 and not transformers_in(module):
        raise ZooError("trainer.strategy.context_parallel needs a model with a zoo.GPT or a zoo.Transformer.")


def _expert_layers(module: nn.Module) -> list[MixtureOfExperts]:
    return [part for part in module.modules() if isinstance(part, MixtureOfExperts)]


def transformers_in(module: nn.Module) -> list[Transformer]:
    """The outermost stacks of blocks, each once."""
    if isinstance(module, Transformer):
        return [module]
    return list(dict.fromkeys(body for child in module.children() for body in transformers_in(child)))


def shard(module: nn.Module, mesh: Mesh, device: torch.device, compute_dtype: torch.dtype | None) -> Any:
    """Shard each block as one FSDP2 unit, and all the rest as the `Root`, which keeps an embedding and a head tied.

    Every rank gets its shards from the first rank's weights, since in a script without a seed each draws its own.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    dtypes = (compute_dtype, compute_dtype and torch.float32)
    scalars = {weight for weight in module.parameters() if weight.dim() == 0}  # which FSDP2 cannot shard
    taken: set[nn.Parameter] = set(scalars)  # the weights that later units must ignore

    def shard_unit(unit: nn.Module, on: Any, blank: Callable[[Tensor], Tensor], **policy: Any) -> None:
        """FSDP2 cuts its shards out of blank weights. Only then are they filled."""
        whole = {name: weight for name, weight in unit.named_parameters() if weight not in taken}
        replace_parameters(unit, lambda weight: weight if weight in taken else blank(weight))
        kept = taken.intersection(unit.parameters())
        fully_shard(unit, mesh=on, mp_policy=MixedPrecisionPolicy(*dtypes, **policy), ignored_params=kept)
        while whole:
            name, weight = whole.popitem()
            _fill(unit.get_parameter(name), weight, device)
        taken.update(unit.parameters())

    materialise(module, parameters=False)
    for tensor in (*(weight for weight in module.parameters() if weight in scalars), *module.buffers()):
        tensor.detach().copy_(_from_first_rank(tensor, device))

    experts = []
    for layer in _expert_layers(module) if mesh.expert_parallel > 1 else ():
        spread_on, shard_on = mesh.for_experts(device.type, layer.n_experts)
        experts.append(spread := layer.spread(spread_on.get_group()))
        adapt_within(spread)
        shard_unit(spread, shard_on, partial(_blank_experts, spread_on, device), cast_forward_inputs=False)
    on, blank = mesh.for_weights(device.type), partial(_blank, device)
    for block in reversed(_separable_blocks(module)):
        block.register_forward_hook(_output_last)
        shard_unit(block, on, blank)
    root: Any = Root(module, experts)
    shard_unit(root, on, blank, cast_forward_inputs=False)  # a batch may hold targets, which must keep their precision

    # A callback may call the module or a decoder between steps. What that gathered is out of date by the next step.
    for called in (module, *(each for each in module.modules() if isinstance(each, Decoder))):
        called.register_forward_pre_hook(lambda *_: root.unshard())
    root.register_forward_pre_hook(lambda *_: root.reshard(), prepend=True)
    for body in transformers_in(module) if mesh.context_parallel > 1 else ():
        body.split_sequences(Slices(mesh.sequence_group(device.type)))
    return root


def set_accumulating(root: Any, is_accumulating: bool, reduce_once: bool) -> None:
    """Tell the root that `shard` gave whether more micro-batches follow in this step."""
    if reduce_once:
        root.set_requires_gradient_sync(not is_accumulating)
    root.set_requires_all_reduce(not is_accumulating)  # among the ranks that hold the same shard


def _blank(device: torch.device, weight: Tensor) -> Tensor:
    return weight.new_empty(weight.shape, device=device)


def _blank_experts(mesh: Any, device: torch.device, stack: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    own = stack.new_empty(len(stack) // mesh.size(), *stack.shape[1:], device=device)
    return DTensor.from_local(own, mesh, [Shard(0)])


@torch.no_grad()
def _fill(sharded: Tensor, weight: Tensor, device: torch.device) -> None:
    """A rank reads its own rows of a stored weight. Any other weight comes from the first rank."""
    if not has_values(weight):  # as in `zoo plan`
        return
    is_stored = isinstance(weight, Deferred) and not weight.is_drawn
    local(sharded).copy_(in_memory((weight if is_stored else _from_first_rank(weight, device))[own_rows(sharded)]))


def _from_first_rank(tensor: Tensor, device: torch.device) -> Tensor:
    values = in_memory(tensor).detach().to(device).contiguous() if dist.get_rank() == 0 else _blank(device, tensor)
    dist.broadcast(values, src=0)
    return values


def _separable_blocks(module: nn.Module) -> list[Block]:
    """The blocks that share no weight with anything outside them. Sharding the others apart would untie the weight."""

    def uses_in(part: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in part.named_parameters(remove_duplicate=False))

    uses = uses_in(module)
    blocks = Counter(each for _, each in module.named_modules(remove_duplicate=False) if isinstance(each, Block))
    return [
        block
        for block, repeats in blocks.items()
        if all(uses[weight] == repeats * count for weight, count in uses_in(block).items())
    ]


def _output_last(block: Block, args: tuple[Any, ...], output: Tensor) -> Tensor:
    """Make the output the block's last operation, so that the backward pass reaches it before any auxiliary loss.

    FSDP2 gathers the block's weights only when the backward pass reaches the output.
    """
    has_aux_losses = len(args) > 1 and isinstance(args[1], Context) and args[1].aux.records
    return output.clone() if has_aux_losses else output
