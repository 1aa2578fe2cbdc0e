"""Every check: its tests, the cases in which they run, and which runs a breach would spoil."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from zoo.checks import layouts, leaks, learning, masks, outputs, state, width
from zoo.checks.cases import LONG, MEDIUM, SHORT, TOTAL_STEPS, Case, Precision, RunConditions
from zoo.checks.tolerance import TestFunction

_LONGEST, _SMALL = 4096, 16  # tokens: for a last look at causality, and for what is slow
_ODD = 13  # tokens: a size that no other dimension is likely to have
_MASKS = ("causal", "attention_mask", "documents")
_HALF: tuple[Precision, ...] = ("autocast", "bf16")


class Test(NamedTuple):
    function: TestFunction
    cases: Sequence[Case]  # for every model
    further: Sequence[Case] = ()  # for a model with a user's part, as far as its size allows
    stops: Callable[[RunConditions], bool] = lambda run: True  # whether a breach stops a run that meets its case
    keywords: tuple[str, ...] = ()  # which the model's `forward` must take
    unless: str = ""  # a check whose breach this test would only repeat
    for_built_in: bool = True  # whether a model of built-in parts alone gets it


class Check(NamedTuple):
    effect: str  # what a warning says will follow from a breach that does not stop the run
    tests: Sequence[Test]
    advice: str = ""  # on the usual cause of a breach


def _crossed(
    modes: Sequence[str], lengths: Sequence[int], precisions: Sequence[Precision] = ("fp32",), packed: bool = False
) -> list[Case]:
    """A case for each combination."""
    return [
        Case(length, training=mode != "evaluation", dropout=mode == "dropout", precision=precision, packed=packed)
        for precision, length, mode in product(precisions, lengths, modes)
    ]


def _never(run: RunConditions) -> bool:
    return False


_EVALUATION, _TRAINING, _DROPOUT = ["evaluation"], ["training"], ["dropout"]
_BOTH = _EVALUATION + _TRAINING
_LONG_OR_HALF = [Case(LONG), *_crossed(_EVALUATION, [_SMALL], _HALF)]
_LAYOUT_ADVICE = "Take positions from context.positions, and mix tokens only through zoo.attend or zoo.recur"
_SCORES = "the scores of a run that meets this will be wrong"

CHECKS: dict[str, Check] = {
    "shape and dtype": Check(
        _SCORES, [Test(outputs.shapes, _crossed(_BOTH, [MEDIUM])), Test(outputs.finite, _crossed(_BOTH, [LONG]))]
    ),
    "causality": Check(
        _SCORES,
        [
            Test(leaks.causality, _crossed(_BOTH + _DROPOUT, [SHORT]), for_built_in=False),
            Test(
                leaks.causality,
                _crossed(_BOTH, [MEDIUM, LONG]),
                further=[Case(SHORT, training=True, fixed_noise=phase) for phase in (0, 1)]
                + [Case(SHORT, training=True, step=step) for step in (0, TOTAL_STEPS - 1)]
                + _crossed(_DROPOUT, [MEDIUM, LONG])
                + _crossed(_BOTH, [SHORT, MEDIUM], packed=True)
                + _crossed(_TRAINING, [LONG], packed=True)
                + _crossed(_BOTH, [SHORT, LONG], ["autocast"])
                + _crossed(_BOTH, [SHORT], ["bf16"])
                + _crossed(_TRAINING, [LONG], ["bf16"])
                + _crossed(_BOTH, [_LONGEST]),
            ),
        ],
    ),
    "batch rows": Check(
        _SCORES,
        [
            Test(
                leaks.rows,
                [Case(SHORT), Case(MEDIUM, training=True)],
                further=_crossed(_EVALUATION, [MEDIUM])
                + _crossed(_TRAINING + _DROPOUT, [SHORT])
                + _crossed(_BOTH, [SHORT], _HALF)
                + _crossed(_TRAINING, [MEDIUM], packed=True)
                + _crossed(_TRAINING, [LONG]),
                stops=lambda run: run.micro_batch_size > 1,
            )
        ],
    ),
    "padding": Check(
        "text that is generated in batches will be wrong",
        [
            Test(layouts.padding, [Case(MEDIUM)], further=_LONG_OR_HALF, stops=_never, keywords=("attention_mask",)),
            Test(
                leaks.from_padding,
                [],
                further=_crossed(_TRAINING + _DROPOUT, [_SMALL]),
                stops=_never,
                keywords=("attention_mask",),
                unless="causality",
            ),
        ],
        _LAYOUT_ADVICE,
    ),
    "documents": Check(
        "a run with data.mask_documents will be wrong",
        [
            Test(
                layouts.documents,
                _crossed(_EVALUATION, [MEDIUM, LONG], packed=True),
                further=_crossed(_EVALUATION, [_SMALL], _HALF, packed=True),
                keywords=("documents",),
            ),
            Test(
                leaks.between_documents,
                _crossed(_TRAINING, [_SMALL], packed=True),
                further=_crossed(_DROPOUT, [_SMALL], packed=True)
                + _crossed(_TRAINING, [MEDIUM, LONG], packed=True)
                + _crossed(_BOTH, [_SMALL], _HALF, packed=True),
                keywords=("documents",),
            ),
        ],
        _LAYOUT_ADVICE,
    ),
    "cache": Check(
        "generated text will be wrong",
        [
            Test(layouts.cache, [Case(MEDIUM)], further=_LONG_OR_HALF, stops=_never, keywords=("cache",)),
            Test(
                layouts.padded_cache,
                [Case(_SMALL)],
                stops=_never,
                keywords=("cache", "attention_mask"),
                unless="padding",
            ),
        ],
        f"{_LAYOUT_ADVICE}, whose last state must let a second call go on",
    ),
    "positions": Check(
        "the model will not know where a token stands",
        [Test(masks.positions, [Case(_ODD)], for_built_in=False)],
        "Call zoo.attend, which applies them, or choose LearnedPositions or NoPositions",
    ),
    "prefix": Check(
        "a call with a prefix will be wrong",
        [
            Test(masks.prefix, [Case(_SMALL)], stops=_never, keywords=("prefix",), unless="causality"),
            Test(masks.cached_prefix, [Case(_SMALL)], stops=_never, keywords=("prefix", "cache"), unless="cache"),
        ],
    ),
    "encoder": Check(
        "a call with causal=False will be wrong",
        [Test(masks.encoder, [Case(_SMALL)], stops=_never, keywords=_MASKS, unless="padding")],
    ),
    "memory": Check("a call with a memory will be wrong", [Test(masks.memory, [Case(_SMALL)])]),
    "loss": Check(_SCORES, [Test(outputs.loss, [Case(_SMALL)], further=[Case(MEDIUM, packed=True)])]),
    "gradients": Check(
        "that weight is not trained, and several devices will fail",
        [
            Test(
                learning.finite_gradients,
                [Case(MEDIUM, training=True)],
                further=_crossed(_TRAINING, [LONG])
                + _crossed(_TRAINING, [MEDIUM], packed=True)
                + _crossed(_TRAINING, [_SMALL], _HALF),
            ),
            Test(
                learning.unused_weights, [Case(MEDIUM, training=True)], stops=lambda run: run.ranks > 1 or run.compared
            ),
        ],
    ),
    "bf16": Check(
        "training or generating in that precision will be wrong",
        [
            Test(
                outputs.half_precision,
                _crossed(_EVALUATION, [_SMALL], _HALF),
                further=_crossed(_TRAINING, [_SMALL], _HALF) + _crossed(_EVALUATION, [LONG], _HALF),
            )
        ],
        "Keep a recurrent state and any long sum in fp32, outside autocast",
    ),
    "rebuild": Check(
        "a loaded or resumed model will differ from the trained one",
        [Test(state.rebuild, [Case(MEDIUM)], stops=_never), Test(state.unsaved_step, [Case(SHORT)])],
    ),
    "init": Check(
        "the model will not start as the part intends",
        [
            Test(learning.cleared_biases, [], further=[Case(SHORT)]),
            Test(learning.unscaled_tables, [Case(SHORT)], for_built_in=False),
        ],
    ),
    "width": Check("its rates will not transfer to another width", [Test(width.coordinates, [Case(_SMALL)])]),
    "state": Check(
        _SCORES,
        [
            Test(state.between_evaluations, [Case(SHORT)], further=[Case(MEDIUM)]),
            Test(state.stale_weights, [], further=[Case(SHORT)]),
            Test(
                state.in_training,
                [Case(SHORT, training=True)],
                stops=lambda run: run.splits_batch or run.activation_checkpointing,
            ),
        ],
    ),
    "randomness": Check(_SCORES, [Test(state.randomness, [Case(SHORT)])]),
    "inputs": Check(
        "whatever else reads that tensor will be wrong",
        [Test(outputs.inputs, [Case(SHORT)], further=[Case(SHORT, training=True)], stops=_never)],
    ),
    "terms": Check(
        "micro-batches or several devices will give another run",
        [
            Test(
                learning.usable_terms,
                [Case(_SMALL, training=True)],
                further=_crossed(_TRAINING, [MEDIUM], packed=True) + _crossed(_TRAINING, [_SMALL], ["autocast"]),
            ),
            Test(learning.split_terms, [Case(_SMALL, training=True)], stops=lambda run: run.splits_batch),
        ],
    ),
    "checkpointing": Check(
        "a run with activation_checkpointing will be wrong",
        [
            Test(
                learning.checkpointing,
                [Case(SHORT, training=True)],
                further=_crossed(_DROPOUT, [SHORT]),
                stops=lambda run: run.activation_checkpointing,
            )
        ],
    ),
}
