"""The same comparison at several sizes: how the variants grow, and what their gains do."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from zoo.errors import ZooError, require_choice, require_positive
from zoo.lab.comparison.variant import Assemble, Candidate, Variant, options_of, prepare
from zoo.lab.statistics import Choice, Difference, paired_difference
from zoo.models.build import weight_bytes
from zoo.models.width import HEAD_COUNT, scaled_option
from zoo.plugins import load_plugins
from zoo.registry import Description, flatten
from zoo.runs.identity import Settings
from zoo.training.job import Job


def grown_rungs(candidates: list[Candidate], n_rungs: int, grow: list[str]) -> list[list[Variant]]:
    """Every variant at every size. On each rung, all grow by the factor that doubles the baseline's parameters."""
    require_positive(**{"--ladder": n_rungs})
    for name in grow:
        require_choice("--grow", name, ("heads", "depth"))
    smallest = prepare(candidates)
    rungs, baseline, factor = [smallest], smallest[0].net, 1.0
    for rung in range(1, n_rungs):
        _require_scalable(smallest, ["d_model", *({"heads": "n_heads", "depth": "n_layers"}[name] for name in grow)])
        load_plugins(smallest[0].config["plugin"])
        factor = _next_factor(baseline, factor, grow, target=2**rung)
        settings = [{"model.net": grown(variant.net, factor, grow)} for variant in smallest]
        rungs.append(prepare([_on_rung(*pair, rung + 1) for pair in zip(candidates, settings, strict=True)]))
        for first, variant in zip(smallest, rungs[-1], strict=True):
            variant.steps = round(first.steps * rungs[-1][0].cost.parameters / smallest[0].cost.parameters)
    return rungs


def listed_rungs(candidates: list[Candidate], values: list[tuple[str, str]]) -> list[list[Variant]]:
    """Every variant at each value of one setting, which alone decides what grows."""
    rungs: list[list[Variant]] = []
    for number, (key, value) in enumerate(values, start=1):
        if key in candidates[0].varied:
            raise ZooError(f"--vary and --ladder both set {key}.")
        rungs.append(prepare([_on_rung(candidate, {key: value}, number) for candidate in candidates]))
        _require_scalable(rungs[-1], [])
        for smaller, larger in zip(*rungs[-2:], strict=True) if number > 1 else ():
            if larger.flops <= smaller.flops:
                raise ZooError(
                    f"{larger} costs no more FLOPs than the rung before it. List --ladder from the smallest."
                )
            if larger.validation_data != smaller.validation_data:
                raise ZooError(f"{larger} has other validation text than the rung before it.")
    return rungs


def _require_scalable(variants: list[Variant], options: list[str]) -> None:
    for variant in variants:
        if not variant.cost.flops_per_step:
            raise ZooError(f"{variant}: --ladder needs a LanguageModel on a TextData. Use --vary for other sizes.")
        if options_of(variant.config, "model").get("pretrained"):
            raise ZooError(f"{variant}: a pretrained model has one size, so it cannot go on a --ladder.")
        if missing := [name for name in options if name not in variant.net["init_args"]]:
            raise ZooError(f"{variant}: this --ladder grows {missing[0]}, and the model has no such option.")


def bases_of(first: Variant) -> Settings:
    """The settings that carry the first rung's rates over to larger runs, unless the config has any of them."""
    sizes = first.net["init_args"].get("d_model"), first.cost.tokens_per_step, first.tokens
    bases = dict(zip(("base_width", "base_batch_tokens", "base_run_tokens"), sizes, strict=True))
    if not first.can_transfer or any(map(options_of(first.config, "model").get, bases)):
        return {}
    return {f"model.{name}": size for name, size in bases.items()}


def _on_rung(candidate: Candidate, settings: Settings, number: int) -> Candidate:
    candidate = candidate._replace(assemble=partial(_assemble_with, candidate.assemble, settings))
    if number == 1:
        return candidate
    return candidate._replace(name=f"{candidate}, rung {number}", label=f"{candidate.label}-rung{number}")


def _assemble_with(assemble: Assemble, first: Settings, settings: Settings) -> tuple[Job, Settings]:
    return assemble(first | settings)


def _next_factor(net: Description, last: float, grow: Collection[str], target: float) -> float:
    """The factor on the width, above the last one, that comes nearest to `target` times the weights."""
    d_model, before = net["init_args"]["d_model"], weight_bytes(net)

    def miss(factor: float) -> float:
        after = weight_bytes(grown(net, factor, grow))  # 0 for a model that cannot be built on the meta device
        growth = after / before if before and after else factor ** (3 if "depth" in grow else 2)
        return abs(math.log(growth) - math.log(target))

    factors = {_width(net, last * 2 ** (step / 8), grow) / d_model for step in range(1, 10)}
    return min(sorted(factor for factor in factors if factor > last), key=miss)


def grown(net: Description, factor: float, grow: Collection[str] = ()) -> Description:
    """The net at about `factor` times its width. `grow` may name "heads", which then keep their size, and "depth"."""
    d_model = _width(net, factor, grow)
    exact = d_model / net["init_args"]["d_model"]
    scaled = _scaled(net, exact, head_factor=exact if "heads" in grow else 1)
    scaled["init_args"]["d_model"] = d_model
    if "depth" in grow:
        scaled["init_args"]["n_layers"] = round(net["init_args"]["n_layers"] * factor)
    return scaled


def _width(net: Description, factor: float, grow: Collection[str]) -> int:
    """The nearest d_model with whole heads of every kind, or else with heads of a size that kernels take."""
    d_model, n_heads = net["init_args"]["d_model"], net["init_args"].get("n_heads", 1)
    if "heads" in grow:
        settings = flatten({"net": net})
        counts = [count for key, count in settings.items() if count and HEAD_COUNT.fullmatch(key.rpartition(".")[2])]
        unit = d_model // math.gcd(d_model, *counts)
    else:
        unit = n_heads * (8 if d_model >= 32 * n_heads else 4 if d_model >= 16 * n_heads else 2)
    return unit * max(round(d_model * factor / unit), d_model // unit + 1)


def _scaled(value: Any, factor: float, head_factor: float, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _scaled(item, factor, head_factor, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_scaled(item, factor, head_factor) for item in value]
    return scaled_option(name, value, factor, head_factor) if type(value) is int else value


def trend(rungs: list[list[Variant]], index: int, differences: list[Difference], verdicts: int) -> Difference:
    """How a variant's difference from the baseline changes per doubling of FLOPs: a line's slope, seed by seed."""
    sizes = np.log2([rung[0].flops for rung in rungs])
    weights = (sizes - sizes.mean()) / np.square(sizes - sizes.mean()).sum()
    slopes, baseline_slopes = (weights @ np.array([rung[side].scores for rung in rungs]) for side in (index, 0))
    from_tuning = float(np.abs(weights) @ [difference.tuning_margin for difference in differences])
    return paired_difference(slopes, baseline_slopes, verdicts, [Choice(grid_loss=from_tuning)])


def course_of_gain(rungs: list[list[Variant]], slope: Difference, differences: list[Difference]) -> str:
    """A slope within noise shows that a gain holds only if it also rules out a change by half of that gain."""
    if slope.verdict != "within noise":
        return "grows" if slope.verdict == "better" else "shrinks"
    doublings = math.log2(rungs[-1][0].flops / rungs[0][0].flops)
    largest_change = (abs(slope.mean) + (slope.margin or 0)) * doublings
    gain = abs(float(np.mean([difference.mean for difference in differences])))
    return "holds" if largest_change <= gain / 2 else "has no trend that these seeds can tell from noise"


def compute_to_match(baselines: list[Variant], score: float, flops: float) -> str:
    """The baseline's FLOPs for this score, as a multiple of `flops`, on straight lines over the log of FLOPs.

    A score beyond the sizes run gets a bound, with < or >.
    """
    points = [(baseline.flops / flops, float(np.mean(baseline.scores))) for baseline in baselines]
    reached = next((index for index, (_, mean) in enumerate(points) if mean <= score), None)
    if reached is None:
        return f">{points[-1][0]:.2f}x"
    if reached == 0:
        return f"{'<' if points[0][1] < score else ''}{points[0][0]:.2f}x"
    (less, above), (more, below) = points[reached - 1 : reached + 1]
    return f"{less * (more / less) ** ((above - score) / (above - below)):.2f}x"
