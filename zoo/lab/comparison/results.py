"""A finished comparison's figures, as the rows of its CSV files."""

import re
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np

from zoo.lab.comparison import tuning
from zoo.lab.comparison.forecast import BEYOND, FITTED_RUNGS, PowerLaw
from zoo.lab.comparison.ladder import compute_to_match, course_of_gain, trend
from zoo.lab.comparison.schedule import Comparison
from zoo.lab.comparison.variant import Variant
from zoo.lab.statistics import Choice, Difference, paired_difference
from zoo.registry import flatten
from zoo.runs.identity import Settings, causes, differences, is_code

Result = dict[str, Any]  # a figure that is not known is None


def n_verdicts(comparison: Comparison) -> int:
    """Each variant gets one at each size and, on a ladder, one on its trend."""
    rungs = comparison.rungs
    return (len(rungs[0]) - 1) * (len(rungs) + (len(rungs) > 1))


def results(comparison: Comparison, rung: list[Variant]) -> list[Result]:
    """After its figures, a row has a column for each setting in which the variants differ."""
    settings = _settings_of(rung)
    keys = [key for own in settings for key in _changed_keys(settings[0], own)]
    return [
        _result(comparison, variant, rung[0]) | {key: own.get(key) for key in keys} | variant.varied
        for variant, own in zip(rung, settings, strict=True)
    ]


def _result(comparison: Comparison, variant: Variant, baseline: Variant) -> Result:
    (name, sign), cost, scores = comparison.metric, variant.cost, variant.scores
    difference = _difference(comparison, variant, baseline)
    mean, margin, detectable, _ = difference or (0, None, None, 0)
    verdict = difference.verdict if difference else "baseline" if variant is baseline else "no verdict"
    speed = variant.step_seconds and round(cost.tokens_per_step / variant.step_seconds)
    is_sound = not variant.diverged  # the seeds that survived would flatter it
    return {
        "variant": variant.name,
        "settings": _changes(baseline, variant),
        "parameters": cost.parameters,
        "tokens": variant.tokens or None,
        "tokens_per_second": speed or None,
        "seeds": len(scores),
        "diverged": variant.diverged,
        f"{name}_mean": sign * float(np.mean(scores)) if is_sound else None,
        f"{name}_std": float(np.std(scores, ddof=1)) if is_sound and len(scores) > 1 else None,
        "difference": sign * mean + 0.0 if difference else None,  # never -0.0
        "ci_low": None if margin is None else sign * mean - margin,
        "ci_high": None if margin is None else sign * mean + margin,
        "verdict": verdict if is_sound else "diverged",
        "detectable_gain": detectable,
        "active_parameters": cost.active_parameters,
        "flops": round(variant.flops) or None,
        "cache_bytes_per_token": cost.cache_bytes and cost.cache_bytes[0],
        "state_bytes": cost.cache_bytes and cost.cache_bytes[1],
        "steps": variant.steps,
        "rate_factor": 2.0**variant.doublings if variant.search else None,
        **{name: variant.net["init_args"].get(name) for name in ("d_model", "n_layers", "n_heads")},
        "epochs": variant.epochs or None,
    }


def _difference(comparison: Comparison, variant: Variant, baseline: Variant) -> Difference | None:
    if variant is baseline or variant.diverged or baseline.diverged or not comparison.is_judged(variant, baseline):
        return None
    choices = [_choice(comparison, side, side.search) for side in (variant, baseline) if side.search]
    return paired_difference(variant.scores, baseline.scores, n_verdicts(comparison), choices)


def _choice(comparison: Comparison, variant: Variant, search: tuning.RateSearch) -> Choice:
    """Above the first rung, the margin also includes what a better factor gained on the last rung."""
    sizes = next(sizes for sizes in comparison.ladders if variant in sizes)
    confirmation = sizes[-1].confirmation
    miss = confirmation.miss if confirmation and variant is not sizes[0] else 0
    return search.choice._replace(grid_loss=search.choice.grid_loss + miss)


def _changes(baseline: Variant, variant: Variant) -> str:
    old, new = _settings_of([baseline, variant])
    changed = _changed_keys(old, new) or causes(differences(old, new))
    return "; ".join(f"{key}: {old.get(key)} -> {new.get(key)}" for key in changed)


def _changed_keys(old: Settings, new: Settings) -> list[str]:
    """The settings that differ, leaving out the hashes of code and weights."""
    return [key for key in causes(differences(old, new)) if not (is_code(key) or key.startswith("model (its"))]


def _settings_of(variants: list[Variant]) -> list[Settings]:
    """If any variant has a pattern of blocks, all spell out that many, so that they compare block by block."""
    n_blocks, each = max(len(variant.net["init_args"].get("blocks") or ()) for variant in variants), []
    for variant in variants:
        net = variant.net["init_args"]
        settings = variant.identity.values | variant.rates(variant.doublings) | {"trainer.max_steps": variant.steps}
        if n_blocks and "block" in net:
            blocks = list(islice(cycle(net.get("blocks") or [net["block"]]), n_blocks))
            others = {key: value for key, value in settings.items() if not re.match(r"model\.net\.blocks?\b", key)}
            settings = flatten({"model.net.blocks": blocks}) | others
        each.append(settings)
    return each


def ladder(comparison: Comparison) -> list[Result]:
    """Each variant at each size, with the FLOPs that the baseline needs to match it."""
    baselines, rows = [rung[0] for rung in comparison.rungs], []
    for number, rung in enumerate(comparison.rungs, start=1):
        for variant, row in zip(rung, results(comparison, rung), strict=True):
            difference = None if any(one.diverged for one in baselines) else _difference(comparison, variant, rung[0])
            for suffix, side in (("", 0), ("_low", 1), ("_high", -1)):
                match = None
                if difference and (difference.margin is not None or not side):
                    score = float(np.mean(variant.scores)) + side * (difference.margin or 0)
                    match = compute_to_match(baselines, score, variant.flops)
                row[f"compute_to_match{suffix}"] = match
            rows.append({"rung": number} | row)
    return rows


def trends(comparison: Comparison) -> list[str]:
    """For each variant, what its gain does over the ladder."""
    rungs, verdicts, sentences = comparison.rungs, n_verdicts(comparison), []
    for index, variant in enumerate(rungs[0][1:], start=1):
        each = [one for rung in rungs if (one := _difference(comparison, rung[index], rung[0]))]
        if len(each) < len(rungs):
            sentences.append(f"{variant} has no trend: runs diverged, or their scores do not compare.")
            continue
        slope = trend(rungs, index, each, verdicts)
        course = f"{-each[0].mean:+.4f} at the smallest size and {-each[-1].mean:+.4f} at the largest"
        if slope.margin is None:
            sentences.append(f"The gain of {variant.name} is {course}.")
            continue
        word = course_of_gain(rungs, slope, each)
        change = f"{-slope.mean:+.4f} ± {slope.margin:.4f} for each doubling of FLOPs"
        sentences.append(f"The gain of {variant.name} {word}: {course}, or {change}.")
    return sentences


def cannot_forecast(comparison: Comparison, sizes: list[Variant]) -> str | None:
    """The reason, if a variant's ladder gets no forecast."""
    if len(sizes) <= FITTED_RUNGS:
        return f"A forecast needs {FITTED_RUNGS + 1} rungs: {FITTED_RUNGS} to fit, and one to test the fit on."
    if any(variant.diverged for variant in sizes):
        return f"{sizes[0]} has no forecast, since runs diverged."
    if comparison.metric.sign < 0 or min(min(variant.scores) for variant in sizes) <= 0:
        return "A forecast needs a loss: a positive metric, of which lower is better."
    if any(smaller.flops >= larger.flops for smaller, larger in pairwise(sizes)):
        return f"{sizes[0]} has no forecast, since its FLOPs do not grow on every rung."
    return None


def forecast(sizes: list[Variant]) -> list[Result]:
    """The largest rung, as the first three rungs predict it, the first four and so on; then any extrapolations."""
    largest, measured = sizes[-1], float(np.mean(sizes[-1].scores))

    def row(fitted: list[Variant], flops: float) -> Result:
        law = PowerLaw([variant.flops for variant in fitted], [variant.scores for variant in fitted])
        prediction, is_test = law.predict(flops), len(fitted) < len(sizes)
        verdict = "no verdict" if prediction.low is None else "holds" if prediction.holds(measured) else "fails"
        return {
            "variant": sizes[0].name,
            "fitted_rungs": len(fitted),
            "flops": round(flops),
            "times_fitted_flops": flops / fitted[-1].flops,
            "predicted": prediction.loss,
            "ci_low": prediction.low,
            "ci_high": prediction.high,
            "measured": measured if is_test else None,
            "error": prediction.error(measured) if is_test else None,
            "verdict": verdict if is_test else "extrapolated",
            "law": str(law),
        }

    rows = [row(sizes[:count], largest.flops) for count in range(FITTED_RUNGS, len(sizes))]
    if rows[-1]["verdict"] == "holds" and not any(variant.repeats_text for variant in sizes):
        rows += [row(sizes, times * largest.flops) for times in BEYOND]
    return rows


def runs(comparison: Comparison) -> list[Result]:
    """Every run that the report rests on."""
    (name, sign), rows = comparison.metric, list[Result]()
    searches = dict(comparison.searches())
    for variant in comparison.variants:
        points = sorted(searches[variant].scores.items()) if variant in searches else []
        scored = [(tuning.SEED, doublings, score) for doublings, score in points]
        scored += [(seed, variant.doublings, score) for seed, score in enumerate(variant.scores)]
        for seed, doublings, score in scored:
            folder = comparison.folders.trial(variant, seed, doublings).file.parent.relative_to(comparison.out)
            purpose = "tuning" if seed == tuning.SEED else "verdict"
            run = {"variant": variant.name, "purpose": purpose, "seed": seed, "rate_factor": 2.0**doublings}
            rows.append(
                run | {"steps": variant.steps, name: sign * score, "folder": folder.as_posix()} | variant.varied
            )
    return rows
