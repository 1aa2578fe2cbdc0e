"""Low-rank adapters on a frozen model: "LoRA: Low-Rank Adaptation of Large Language Models" (Hu et al., 2021).

The adapter of the weight `x.weight` is the module `x.weight_lora`. The model's own modules and keys stay as they are.
The embedding and the head can have an adapter of another kind, which updates the rows of a few tokens.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.batch import IGNORE
from zoo.components.head import Head
from zoo.components.roles import Block, parameter_kinds
from zoo.deferred import edit, in_memory
from zoo.errors import ZooError, require_choice, require_positive, require_within, suggest
from zoo.kernels.linear import Linear
from zoo.registry import is_built_in
from zoo.values import coerce_arguments

SUFFIX = "_lora"


@dataclass
class LoRA:
    """The options of a LanguageModel's `lora`.

    Example:
        model = LanguageModel(net, lora={"rank": 8}, lr=1e-3)

    Args:
        rank: The rank of each projection's update.
        scale: The factor on the update. Others write it as alpha / rank.
        dropout: The rate on the adapters' inputs.
        targets: Names or patterns of the projections to adapt, such as attn or blocks.0.*; all by default.
        base_dtype: Converts the frozen weights to this dtype. The adapters are float32.
    """

    rank: int = 8
    scale: float = 2.0
    dropout: float = 0.0
    targets: list[str] | str | None = None
    base_dtype: Literal["float32", "bfloat16"] | None = None

    def __post_init__(self) -> None:
        for name, kind in (("rank", int), ("scale", int | float), ("dropout", int | float)):
            if not isinstance(value := getattr(self, name), kind) or isinstance(value, bool):
                raise ZooError(f"{name} must be a {'whole number' if kind is int else 'number'}, not {value!r}.")
        require_positive(rank=self.rank, scale=self.scale)
        require_within(0, 1, dropout=self.dropout)
        if self.base_dtype is not None:
            require_choice("base_dtype", self.base_dtype, ("float32", "bfloat16"))
        if self.targets is not None:
            names = self.targets if isinstance(self.targets, list) else str(self.targets).split(",")
            self.targets = [str(name).strip() for name in names]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "LoRA":
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                advice = "Set scale, which is peft's lora_alpha / r." if "alpha" in name else suggest(name, known)
                raise ZooError(f"lora has no option {name}. {advice}")
        try:
            return cls(**coerce_arguments(cls.__init__, options))
        except ZooError as error:
            raise ZooError(f"lora.{error}") from None


class Adapter(nn.Module):
    """The update `scale * B @ A` of a weight (out, in), or of each in a stack (experts, out, in). B starts at zero."""

    def __init__(self, weight: Tensor, lora: LoRA) -> None:
        super().__init__()
        *stack, d_out, d_in = weight.shape
        self.scale, self.dropout = lora.scale, lora.dropout
        self.A = nn.Parameter(torch.empty(*stack, lora.rank, d_in, device=weight.device))
        self.B = nn.Parameter(torch.zeros(*stack, d_out, lora.rank, device=weight.device))
        nn.init.uniform_(self.A, -(d_in**-0.5), d_in**-0.5)  # as in nn.Linear

    def added_to(self, weight: Tensor) -> Tensor:
        """The adapted weight. Dropout here takes the same inputs from every token."""
        kept = F.dropout(torch.ones_like(self.A[..., :1, :]), self.dropout, self.training)
        return weight + (self.B @ (self.A * kept * self.scale)).to(weight.dtype)


class AdaptedLinear(Linear):
    """Applies its adapter to the inputs, so that neither an adapted weight nor its gradient is ever formed."""

    weight_lora: Adapter

    def forward(self, input: Tensor) -> Tensor:
        adapter, rows = self.weight_lora, input.reshape(-1, self.in_features)
        kept = F.dropout(rows.to(adapter.A.dtype), adapter.dropout, self.training)
        y = super().forward(rows)
        y.addmm_(F.linear(kept, adapter.A).to(y.dtype), adapter.B.T.to(y.dtype), alpha=adapter.scale)
        return y.view(*input.shape[:-1], self.out_features)


class RowAdapter(nn.Module):
    """The update of some tokens' rows in the embedding or the head. It starts at zero."""

    tokens: Tensor

    def __init__(self, weight: Tensor, tokens: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("tokens", torch.tensor(tokens, device=weight.device))
        self.rows = nn.Parameter(torch.zeros(len(tokens), weight.size(1), device=weight.device))


class AdaptedEmbedding(nn.Embedding):
    weight_lora: RowAdapter

    def forward(self, input: Tensor) -> Tensor:
        adapter, x = self.weight_lora, super().forward(input)
        one_hot = (input[..., None] == adapter.tokens).to(adapter.rows.dtype)
        return x + (one_hot @ adapter.rows).to(x.dtype)


class _LinearWithRows(Linear):
    weight_lora: RowAdapter

    def forward(self, input: Tensor) -> Tensor:
        adapter, y = self.weight_lora, super().forward(input.reshape(-1, self.in_features))
        update = F.linear(input.reshape(-1, self.in_features).to(adapter.rows.dtype), adapter.rows)
        return y.index_add_(1, adapter.tokens, update.to(y.dtype)).view(*input.shape[:-1], self.out_features)


class AdaptedHead(Head, _LinearWithRows):
    """Takes every loss through `logits`, since a plain head's fused loss reads the weight itself."""

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return self.logits(input)
        return self.summed(input, targets) / (targets != IGNORE).sum().clamp(min=1)


PLAIN_CLASSES: dict[type, type] = {AdaptedLinear: Linear, AdaptedEmbedding: nn.Embedding, AdaptedHead: Head}


def add_adapters(net: nn.Module, lora: LoRA) -> None:
    """Freeze the net, and give an adapter to each projection that `lora` targets."""
    names = _targeted(projections(net), lora.targets)
    net.requires_grad_(False)
    for name in names:
        path, _, attribute = name.rpartition(".")
        layer, holder = net.get_submodule(path), net.get_submodule(path.rpartition(".")[0])
        layer.add_module(attribute + SUFFIX, Adapter(getattr(layer, attribute), lora).train(net.training))
        # Our own parts always call their Linear layers. Other code may read the weight, and so gets an adapted one.
        if type(layer) is Linear and is_built_in(type(holder)):
            layer.__class__ = AdaptedLinear
    for block in _blocks(net):
        adapt_within(block)


def adapt_within(module: nn.Module) -> None:
    """Let a module's layers see their adapted weights while it runs. It overrides an enclosing block."""
    layers = [layer for layer, _, _ in adapters(module) if not isinstance(layer, AdaptedLinear)]
    for layer in layers:
        vars(layer)["_is_adapted_apart"] = not isinstance(module, Block)
    if layers:
        module.register_forward_pre_hook(_show_adapted_weights)
        module.register_forward_hook(_show_own_weights, always_call=True)


def can_adapt_rows(net: nn.Module) -> bool:
    """Whether the net has a GPT's embedding and head."""
    classes = [type(getattr(net, name, None)) for name in ("embedding", "head")]
    return [PLAIN_CLASSES.get(cls, cls) for cls in classes] == [nn.Embedding, Head]


def adapted_tokens(state: Mapping[str, Tensor]) -> list[int]:
    """The tokens whose rows have an update in a state dict."""
    return next((tensor.tolist() for name, tensor in state.items() if name.endswith(f"{SUFFIX}.tokens")), [])


@torch.no_grad()
def adapt_rows(net: Any, tokens: Sequence[int]) -> None:
    """Let the embedding and the head train the rows of just these tokens. A row keeps any update that it has."""
    earlier, tokens = adapted_tokens(net.state_dict()), list(tokens)
    if tokens == earlier:
        return
    is_tied = net.head.weight is net.embedding.weight
    for layer, cls in ((net.embedding, AdaptedEmbedding), (net.head, AdaptedHead)):
        updates = dict(zip(earlier, layer.weight_lora.rows, strict=True)) if earlier else {}
        if earlier:
            del layer.weight_lora
        layer.__class__ = cls if tokens else PLAIN_CLASSES[cls]
        if tokens and is_tied and layer is net.head:
            vars(layer)["weight_lora"] = net.embedding.weight_lora  # no submodule, so it is saved and merged once
        elif tokens:
            layer.weight_lora = RowAdapter(layer.weight, tokens)
            for row, token in zip(layer.weight_lora.rows, tokens, strict=True):
                row.copy_(updates.get(token, row))


def projections(net: nn.Module) -> list[str]:
    """The names of the weights that can have an adapter: the blocks' projections, but no router and no tied weight."""
    kinds = parameter_kinds(net)
    in_blocks = {weight for block in _blocks(net) for weight in block.parameters()}
    owners = Counter(weight for module in net.modules() for weight in module.parameters(recurse=False))
    linear = {module.weight for module in net.modules() if isinstance(module, nn.Linear)}

    def is_projection(name: str, weight: nn.Parameter) -> bool:
        is_stack = kinds.get(weight) == "stacked" and weight.dim() == 3
        return is_stack or ((weight in linear or name.endswith(".in_proj_weight")) and kinds.get(weight) != "router")

    candidates = [(name, weight) for name, weight in net.named_parameters() if weight in in_blocks]
    return [name for name, weight in candidates if owners[weight] == 1 and is_projection(name, weight)]


def adapters(net: nn.Module) -> Iterator[tuple[nn.Module, str, Adapter]]:
    """Yields (layer, the name of its weight, that weight's adapter)."""
    for layer in net.modules():
        for name, child in layer.named_children():
            if isinstance(child, Adapter):
                yield layer, name.removesuffix(SUFFIX), child


def require_no_adapters(net: nn.Module) -> None:
    if any(adapters(net)):
        raise ZooError("This net already has LoRA adapters. Load its base again, or its run, which zoo.load merges.")


def is_of_adapter(name: str) -> bool:
    """Whether the name of a module or a weight is that of an adapter, or of one of its tensors."""
    return name.endswith(tuple(SUFFIX + tensor for tensor in ("", ".A", ".B", ".rows", ".tokens")))


def _targeted(names: list[str], targets: list[str] | str | None) -> list[str]:
    if not names:
        raise ZooError("LoRA adapts the Linear layers inside a model's blocks, and this model has none.")
    if targets is None:
        return names
    if not targets:
        raise ZooError("lora.targets is empty. Leave it out to adapt every projection.")
    chosen: set[str] = set()
    for target in targets:
        if not (matches := [name for name in names if fnmatchcase(f".{name}.", f"*.{target}.*")]):
            known = dict.fromkeys(name.split(".", 2)[-1].removesuffix(".weight") for name in names)
            raise ZooError(f"lora.targets: no projection matches {target!r}. Choose from: {', '.join(known)}.")
        chosen.update(matches)
    return [name for name in names if name in chosen]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost blocks, each once."""
    if isinstance(module, Block):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in _blocks(child)))


def _show_adapted_weights(block: nn.Module, args: Any) -> None:
    """While the block runs, a plain attribute hides the parameter of the same name."""
    for layer, name, adapter in adapters(block):
        if not isinstance(layer, AdaptedLinear) and layer._is_adapted_apart != isinstance(block, Block):
            vars(layer)[name] = adapter.added_to(getattr(layer, name))


def _show_own_weights(block: nn.Module, args: Any, output: Any) -> None:
    for layer, name, _ in adapters(block):
        vars(layer).pop(name, None)


@torch.no_grad()
def merge(net: nn.Module, weights: Mapping[str, Tensor], scale: float) -> None:
    """Add the adapters among `weights` to a net that has none."""
    adapted = [key.removesuffix(f"{SUFFIX}.A") for key in weights if key.endswith(f"{SUFFIX}.A")]
    for name in adapted:
        A, B = weights[f"{name}{SUFFIX}.A"], weights[f"{name}{SUFFIX}.B"]
        add_product(net.get_parameter(name), in_memory(A), in_memory(B), scale)
    for name in (key.removesuffix(f"{SUFFIX}.rows") for key in weights if key.endswith(f"{SUFFIX}.rows")):
        weight, tokens = net.get_parameter(name), weights[f"{name}{SUFFIX}.tokens"]
        weight[tokens] = (weight[tokens] + weights[f"{name}{SUFFIX}.rows"]).to(weight.dtype)


def add_product(weight: Tensor, A: Tensor, B: Tensor, scale: float) -> None:
    """Add `scale * B @ A` in float64, so that every machine rounds to the same weights."""
    edit(weight, lambda values: values.copy_((B.double() @ A.double()).mul_(scale).add_(values).float()))


def merge_adapters(net: nn.Module) -> None:
    """Make an adapted net a plain one that computes the same, and whose weights all train."""
    for layer, name, adapter in list(adapters(net)):
        delattr(layer, name + SUFFIX)
        merge(layer, adapter.state_dict(prefix=f"{name}{SUFFIX}."), adapter.scale)
        if isinstance(layer, AdaptedLinear):
            layer.__class__ = Linear  # type: ignore[assignment]
    rows = {name: tensor for name, tensor in net.state_dict().items() if is_of_adapter(name)}
    adapt_rows(net, [])
    merge(net, rows, scale=1.0)
    net.requires_grad_(True)
