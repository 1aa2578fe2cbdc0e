"""Whether activations and their updates keep their size as a model widens: the coordinate check of Yang et al. (2022).

Rates that were tuned at one width serve another only if they do.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo.checks.cases import TOTAL_STEPS, Case, Note, Skip
from zoo.checks.hosting import Host, as_decoder
from zoo.checks.noisy_model import NoisyModel, begin_steps
from zoo.components.roles import Block, Decoder, matrix_pieces, parameter_kinds
from zoo.components.terms import collect
from zoo.models.build import with_few_layers
from zoo.models.width import at_width, option_of, skeleton_of, width_scales
from zoo.optim.groups import classify, parameter_groups
from zoo.optim.muon import Muon
from zoo.seeding import seed_generators

_FACTOR = 8  # between the two widths. A fault of sqrt(width) then changes a size 2.8 times.
_LIMIT = 2.0
_SEEDS = 5
_FEWEST_VALUES = 16  # of an update. With fewer, chance decides its size.
_MOST_WEIGHTS = 3e7
_VOCABULARY = 64
_TOKENS = 4  # in a step. With far fewer tokens than channels, the update has the same rank at both widths.
_STEPS = 2  # the second step reaches what lies behind a gate that starts at zero
_RATES: dict[str, Any] = {"lr": 0.0001, "weight_decay": 0.0, "betas": (0.9, 0.95), "muon_lr": 0.002, "momentum": 0.9}
_SOFTMAXES = (torch.softmax, F.softmax, Tensor.softmax)
_SCORES = "the scores of a softmax in"

Sizes = dict[str, float]  # root mean squares, in the order in which the tensors are computed


def coordinates(noisy: NoisyModel, case: Case) -> None:
    net: Any = noisy.original.body if isinstance(noisy.original, Host) else noisy.original
    if not (isinstance(net, Decoder) and isinstance(option_of(net, "d_model"), int)):
        raise Skip(f"{type(net).__name__} is no zoo.Decoder with the option d_model")
    n_heads = option_of(net, "n_heads") or 0
    unit = 4 * max(n_heads, 1)
    narrow = unit * math.ceil(32 / unit)
    wide = _FACTOR * narrow
    try:
        if sum(weight.numel() for weight in skeleton_of(_small(net, wide)).parameters()) > _MOST_WEIGHTS:
            raise Skip("the model is too large for it, so check its parts one by one")
        # Larger heads show a missing 1 / sqrt(head_dim), and more heads are what `base_width` expects.
        size = _first_change(partial(_sizes, case), _small(net, narrow), _small(net, wide))
        update = _first_change(partial(_updates, narrow), _small(net, narrow), _small(net, wide, _FACTOR * n_heads))
    except Skip:
        raise
    except Exception as error:  # no breach, since a run never builds the model at these widths
        raise Skip(f"it fails at width {narrow} or {wide}, with a {type(error).__name__}") from None

    between = f"from width {narrow} to {wide}, so rates will not transfer"
    if size:
        advice = "Divide them by sqrt(head_dim)" if _SCORES in size else "Draw weights at 1 / sqrt(fan-in)"
        raise Note(f"the size of {size} {between}. {advice}")
    if update:
        raise Note(f"the update of {update} {between}. Keep factors that depend on the width out of forward")


def _first_change(measure: Callable[[Decoder, Decoder], Sizes], *factories: partial[Decoder]) -> str | None:
    """The first tensor whose size differs between two nets, and by how much. It must hold on average over seeds."""
    ratios = defaultdict(list)
    for seed in range(_SEEDS):
        narrow, wide = (measure(*_build(factory, seed)) for factory in factories)
        for name, size in narrow.items():
            # Scores below 1 are harmless, as under muP's 1 / head_dim or in a router that starts out uniform.
            if size > 0 and wide.get(name, 0) > (1 if _SCORES in name else 0):
                ratios[name].append(wide[name] / size)
        means = {name: geometric_mean(values) for name, values in ratios.items()}
        if not (changed := [name for name, mean in means.items() if not 1 / _LIMIT <= mean <= _LIMIT]):
            return None
    name, ratio = changed[0], means[changed[0]]
    return f"{name} grows {ratio:.1f}x" if ratio > 1 else f"{name} shrinks {1 / ratio:.1f}x"


def _small(net: Decoder, d_model: int, n_heads: int | None = None) -> partial[Decoder]:
    """The net at this width, with few layers. Every part keeps the initial weights that it draws itself."""
    changes = {"vocab_size": _VOCABULARY, "init": "torch", "tie_head": False}
    changes = {name: value for name, value in changes.items() if option_of(net, name) is not None}
    return partial(with_few_layers(at_width(net, d_model, n_heads)), **changes)


def _build(factory: partial[Decoder], seed: int) -> tuple[Decoder, Decoder]:
    """A new net, and the model through which to call it. The generators are then alike at every width."""
    seed_generators(seed)
    net = factory()
    # torch draws a bias at 1 / sqrt(fan-in). Where the rest of an output is small, it would shrink with that bias.
    for name, weight in net.named_parameters():
        if name.endswith(".bias"):
            nn.init.zeros_(weight)
    model = as_decoder(net).eval()
    begin_steps(net, 0, TOTAL_STEPS // 2)
    seed_generators(seed)
    return net, model


def _sizes(case: Case, net: Decoder, model: Decoder) -> Sizes:
    """Of each module's output and of the scores of its softmax, before training."""
    tokens = torch.randint(_VOCABULARY, (8, case.length))
    sizes: Sizes = {}
    running: list[str] = []

    def leave(*_: Any) -> None:
        running.pop()

    def note(kind: str, name: str, values: Tensor) -> None:
        unmasked = values[values.abs() < 1e8]
        sizes.setdefault(f"{kind} {name}", float(unmasked.square().mean().sqrt()))

    with ExitStack() as stack, torch.no_grad(), collect():
        for name, module in net.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
            stack.enter_context(module.register_forward_hook(leave))
        for block in [module for module in net.modules() if isinstance(module, Block)][:1]:
            stack.enter_context(block.register_forward_pre_hook(lambda *_: sizes.clear()))  # embeddings have any scale
        stack.enter_context(_on_outputs(net, partial(note, "the output of")))
        with _WatchScores(lambda scores: note(_SCORES, running[-1], scores)):
            model(tokens)
    return sizes


def _updates(base_width: int, net: Decoder, model: Decoder) -> Sizes:
    """How much a few steps of Muon change each module's output, with the outputs of earlier modules held fixed."""
    row = torch.randint(_VOCABULARY, (1, min(_TOKENS, net.context_length)))
    before: dict[str, list[Tensor]] = defaultdict(list)
    with _on_outputs(net, lambda name, output: before[name].append(output.clone())), torch.no_grad(), collect():
        model(row)

    blocks = [module for module in net.modules() if isinstance(module, Block)]
    kinds = classify(net, blocks, getattr(net, "head", None), parameter_kinds(net))
    settings = _RATES | dict.fromkeys(("embedding_lr", "lr_scales", "decay_scales"))
    groups = parameter_groups(net, kinds, settings, matrix_pieces(net), width_scales(net, net, base_width))
    optimizer = Muon(groups, **_RATES)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with torch.enable_grad(), collect():
            model(row, targets=row.roll(-1, 1)).backward()
        optimizer.step()

    sizes: Sizes = {}
    # Each weight counts for the innermost module around it that gave an output.
    around = [[name for name in before if key.startswith(f"{name}.")] for key, _ in net.named_parameters()]
    owners = {max(names, key=len) for names in around if names}

    def put_back(name: str, output: Tensor) -> Tensor:
        old = before[name].pop(0) if before[name] else output
        if old.shape != output.shape:  # an expert that now gets other tokens
            return output
        if name in owners and output.numel() >= _FEWEST_VALUES:
            # The median leaves out a token that has changed its route.
            sizes.setdefault(f"the output of {name}", float((output - old).square().mean(-1).median().sqrt()))
        return old

    with _on_outputs(net, put_back), torch.no_grad(), collect():
        model(row)
    return sizes


def _on_outputs(net: nn.Module, hook: Callable[[str, Tensor], Tensor | None]) -> ExitStack:
    """Shows the output of each module within the net. What the hook returns takes its place."""

    def show(name: str, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        return hook(name, output) if name and isinstance(output, Tensor) and output.is_floating_point() else None

    stack = ExitStack()
    for name, module in net.named_modules():
        stack.enter_context(module.register_forward_hook(partial(show, name)))
    return stack


class _WatchScores(TorchFunctionMode):
    """Shows what goes into each softmax, whether `zoo.attend` calls it or a part's own code."""

    def __init__(self, show: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.show = show

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SOFTMAXES and args:
            self.show(args[0])
        elif func is F.scaled_dot_product_attention and len(args) > 1:
            q, k = args[:2]
            k = k.repeat_interleave(q.size(-3) // k.size(-3), -3) if kwargs.get("enable_gqa") else k
            self.show(q @ k.mT * (kwargs.get("scale") or q.size(-1) ** -0.5))
        return func(*args, **kwargs)
