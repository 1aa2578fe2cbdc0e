"""Tests of a model against its contract. A part is tested inside a small GPT."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.components.block import TransformerDecoderBlock
from zoo.components.cache import KVCache
from zoo.components.experts import MixtureOfExperts
from zoo.components.head import IGNORE
from zoo.components.positions import RotaryPositions
from zoo.components.roles import Attention, Block, Decoder, FeedForward, Norm, Positions, accepts, description_of
from zoo.components.routers import Router
from zoo.errors import ZooError, locate
from zoo.models.build import build_with_weights
from zoo.models.gpt import GPT
from zoo.registry import Part, find, is_built_in, options, role_of

_SIZES: dict[str, Any] = {"vocab_size": 64, "d_model": 64, "n_heads": 4, "n_layers": 2, "context_length": 320}
_LENGTH, _LONG = 96, 1024  # tokens for every check, and for a further look at causality
_EXACT, _ROUNDING = 1e-5, 2e-4  # of the largest logit: for the same computation, and for one in another order


Check = Callable[[Decoder, Tensor], None]


class Breach(AssertionError):
    """A model broke its contract."""


class Result(NamedTuple):
    check: str
    verdict: str  # ok, FAILED or skipped
    detail: str = ""


def check(subject: str | Callable[..., Part] | Decoder) -> None:
    """Run the checks of `zoo check`, and raise an AssertionError that lists every breach.

    Example:
        def test_my_mlp():
            zoo.check(partial(MyMLP, slope=2.0))

    Args:
        subject: A registered name, a part's class or a `functools.partial` of one, or a model, which is not changed.
    """
    net = subject if isinstance(subject, Decoder) else host(find(subject) if isinstance(subject, str) else subject)()
    if failed := [f"{result.check}: {result.detail}" for result in run_checks(net) if result.verdict == "FAILED"]:
        raise Breach("\n".join(failed))


def host(part: Any) -> partial[Any]:
    """A small model that holds the part."""
    cls = getattr(part, "func", part)
    if not (isinstance(cls, type) and issubclass(cls, Part)):
        raise ZooError("zoo.check takes a part's name or class, a functools.partial of the class, or a whole model.")
    role = role_of(cls)
    if role is Decoder:
        sizes = {name: size for name, size in _SIZES.items() if name in options(cls)}
        return partial(cls, **sizes | getattr(part, "keywords", {}))
    slots: dict[type[Part], dict[str, Any]] = {
        Positions: {"positions": part},
        Block: {"block": part},
        Attention: {"block": partial(TransformerDecoderBlock, attn=part), "positions": RotaryPositions},
        FeedForward: {"block": partial(TransformerDecoderBlock, mlp=part)},
        Router: {"block": partial(TransformerDecoderBlock, mlp=partial(MixtureOfExperts, router=part))},
        Norm: {"block": partial(TransformerDecoderBlock, norm=part), "norm": part},
    }
    return partial(GPT, **_SIZES | slots[role])


def require_trainable(net: Decoder) -> list[str]:
    """Refuse a model that cannot run, or in which a user's part sees the future. Returns warnings of lesser faults."""
    own = sorted({type(m).__name__ for m in net.modules() if isinstance(m, Part) and not is_built_in(type(m))})
    if not own:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            net(torch.zeros(1, 1, dtype=torch.int64))
        return []
    lesser, warnings = {"loss": "its scores", "cache": "generated text"}, []
    for result in run_checks(net, "shape and dtype", "causality", *lesser):
        if result.verdict == "FAILED":
            message = f"The model with {', '.join(own)} fails the check of {result.check}: {result.detail}"
            if result.check not in lesser:
                raise ZooError(message)
            warnings.append(f"{message}. So {lesser[result.check]} will be wrong; see `zoo check`.")
    return warnings


def run_checks(net: Decoder, *only: str) -> Iterator[Result]:
    try:
        probe = _shaken(net)
    except RuntimeError as error:
        raise ZooError(f"The model cannot be checked, since copy.deepcopy fails on it: {error!s:.200}") from None
    size = (3, min(net.context_length, _LENGTH))
    tokens = torch.randint(min(getattr(net, "vocab_size", 64), 256), size, generator=torch.Generator().manual_seed(0))
    for name, (test, keyword) in CHECKS.items():
        if only and name not in only:
            continue
        if keyword and not accepts(net, keyword):
            yield Result(name, "skipped", f"{type(net).__name__}.forward does not take {keyword}")
            continue
        try:
            with torch.random.fork_rng(devices=[]):
                test(probe.eval(), tokens)
            result = Result(name, "ok")
        except Breach as breach:
            result = Result(name, "FAILED", str(breach))
        except Exception as error:
            result = Result(name, "FAILED", f"{locate(error).splitlines()[0]:.300}")
        yield result


@torch.no_grad()
def _shaken(net: Decoder) -> Decoder:
    """A copy with noise on every weight. A zero gate hides a fault, and small weights make attention nearly uniform."""
    net, generator = copy.deepcopy(net).float().cpu(), torch.Generator().manual_seed(0)
    for weight in net.parameters():
        if weight.dim() > 1:
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=weight[0].numel() ** -0.5)
        else:
            weight.add_(0.1 + 0.2 * torch.rand(weight.shape, generator=generator))
    return net


@torch.no_grad()
def _logits(net: Decoder, tokens: Tensor, **keywords: Any) -> Tensor:
    """With the same dropout and the same buffers on every call."""
    buffers = [(buffer, buffer.clone()) for buffer in net.buffers()]
    torch.default_generator.manual_seed(0)
    logits = net(tokens, **keywords)
    for buffer, before in buffers:
        buffer.copy_(before)
    return logits


def _first_change(got: Tensor, wanted: Tensor, tolerance: float) -> tuple[int, int] | None:
    """The first (row, position) at which two (B, T, vocab_size) tensors differ."""
    differs = ~((got - wanted).abs() <= tolerance * wanted.abs().max()).all(-1)
    return next(((row, position) for row, position in differs.nonzero().tolist()), None)


def _other(tokens: Tensor) -> Tensor:
    return (tokens - 1).abs()


def _shapes(net: Decoder, tokens: Tensor) -> None:
    def look(part: nn.Module, args: tuple[Any, ...], y: Any) -> None:
        x, name = args[0], type(part).__name__
        if not isinstance(y, Tensor):
            raise Breach(f"{name} returned a {type(y).__name__}, not a tensor")
        if y.shape != x.shape or y.dtype != x.dtype:
            raise Breach(f"{name} turned {tuple(x.shape)} {x.dtype} into {tuple(y.shape)} {y.dtype}")

    parts = [module for module in net.modules() if isinstance(module, Block | Attention | FeedForward | Norm)]
    hooks = [part.register_forward_hook(look) for part in parts]
    try:
        for batch in (tokens, tokens[:1, :1], tokens[:2, :5]):
            logits = _logits(net, batch)
            if logits.dim() != 3 or logits.shape[:2] != batch.shape or logits.dtype != torch.float32:
                raise Breach(f"{tuple(batch.shape)} tokens gave {tuple(logits.shape)} {logits.dtype} logits")
            if not logits.isfinite().all():
                raise Breach(f"{tuple(batch.shape)} tokens gave non-finite logits")
    finally:
        for hook in hooks:
            hook.remove()


def _causality(net: Decoder, tokens: Tensor) -> None:
    length, long = tokens.size(1), tokens.flatten().repeat(_LONG)[None, : min(net.context_length, _LONG)]
    # A short input first, where one token weighs more in any average over time.
    inputs = [(tokens[:, :8], [*range(7, 0, -1)]), (tokens, [length // 3, length * 2 // 3, length - 1])]
    beyond = [(long, [128, 256, 512, long.size(1) * 5 // 6])] if long.size(1) > length else []  # where chunks often end
    for training in (False, True):
        for batch, places in inputs if training else inputs + beyond:
            before = _logits(net.train(training), batch)
            for place in (place for place in places if 0 < place < batch.size(1)):
                changed = batch.clone()
                changed[:, place] = _other(batch[:, place])
                if found := _first_change(_logits(net, changed)[:, :place], before[:, :place], _EXACT):
                    raise Breach(f"position {found[1]} changed when position {place} did" + " (in training)" * training)


def _rows(net: Decoder, tokens: Tensor) -> None:
    for training in (False, True):
        before = _logits(net.train(training), tokens)
        for row in range(len(tokens)):
            changed = tokens.clone()
            changed[row] = _other(tokens[row, :1])
            after = _logits(net, changed)
            after[row] = before[row]
            if found := _first_change(after, before, _EXACT):
                raise Breach(f"row {found[0]} changed when row {row} did" + " (in training)" * training)


def _beyond_rounding(test: Check) -> Check:
    """A steep part can blow fp32's rounding up to the size of a fault. A true fault is still there in fp64."""

    def twice(net: Decoder, tokens: Tensor) -> None:
        try:
            test(net, tokens)
        except Breach as breach:
            try:
                test(copy.deepcopy(net).double(), tokens)
            except Exception:
                raise breach from None

    return twice


@_beyond_rounding
def _padding(net: Decoder, tokens: Tensor) -> None:
    pad = min(3, tokens.size(1) - 1)
    text, filler = tokens[:, pad:], tokens[:, :pad]
    wanted, real = _logits(net, text), torch.arange(tokens.size(1)).expand_as(tokens) >= pad
    for side, padded, mask in (("left", tokens, real), ("right", torch.cat([text, filler], 1), real.flip(1))):
        got = _logits(net, padded, attention_mask=mask)[mask].view_as(wanted)
        if found := _first_change(got, wanted, _ROUNDING):
            raise Breach(f"position {found[1]} changed when {pad} tokens of padding were put on the {side}")
    if not _logits(net, tokens, attention_mask=torch.zeros_like(real)).isfinite().all():
        raise Breach("a row of padding alone gave non-finite logits")


@_beyond_rounding
def _cache(net: Decoder, tokens: Tensor) -> None:
    cache, length = KVCache(tokens.size(1)), tokens.size(1)
    cuts = sorted({cut for cut in (5, 6, 10, 12, length - 2, length - 1) if 0 < cut < length})
    got = torch.cat([_logits(net, chunk, cache=cache) for chunk in tokens.tensor_split(cuts, 1)], 1)
    if found := _first_change(got, _logits(net, tokens), _ROUNDING):
        raise Breach(f"position {found[1]} changed when the tokens before it came from the cache")


def _loss(net: Decoder, tokens: Tensor) -> None:
    targets = tokens.roll(-1, 1)
    targets[:, -1] = IGNORE
    got, wanted = _logits(net, tokens, targets=targets), nn.functional.cross_entropy(_logits(net, tokens).mT, targets)
    if got.dim() or not torch.isclose(got, wanted, rtol=1e-3):
        raise Breach(f"in evaluation the loss is {got.mean():.4f}, but the logits' mean cross-entropy is {wanted:.4f}")


def _gradients(net: Decoder, tokens: Tensor) -> None:
    trained = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    loss = net.train()(tokens, targets=tokens.roll(-1, 1))
    for name, grad in zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True):
        if grad is None or not grad.isfinite().all():
            raise Breach(f"{name} gets {'no' if grad is None else 'a non-finite'} gradient")


def _bf16(net: Decoder, tokens: Tensor) -> None:
    tokens = tokens[:, :16]
    wanted = _logits(net, tokens)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = _logits(net, tokens)
    for mode, got in (("under autocast", mixed), ("with bf16 weights", _logits(copy.deepcopy(net).bfloat16(), tokens))):
        error = float((got.float() - wanted).norm() / wanted.norm())
        if not error < 0.25:  # sound parts are within a few percent
            raise Breach(f"{mode} the logits are {error:.0%} off those in fp32")


def _rebuild(net: Decoder, tokens: Tensor) -> None:
    torch.default_generator.manual_seed(1)
    rebuilt = build_with_weights(description_of(net), net.state_dict()).eval()
    if found := _first_change(_logits(rebuilt, tokens), _logits(net, tokens), _EXACT):
        raise Breach(f"position {found[1]} differs after a rebuild: some state is neither an option nor in state_dict")


# Each check, and the keyword that a model's `forward` must take for it.
CHECKS: dict[str, tuple[Check, str | None]] = {
    "shape and dtype": (_shapes, None),
    "causality": (_causality, None),
    "batch rows": (_rows, None),
    "padding": (_padding, "attention_mask"),
    "cache": (_cache, "cache"),
    "loss": (_loss, None),
    "gradients": (_gradients, None),
    "bf16": (_bf16, None),
    "rebuild": (_rebuild, None),
}
