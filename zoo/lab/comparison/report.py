"""A comparison's report: its tables, its notes and its files."""

import copy
from collections.abc import Iterator

from zoo.files import write_text
from zoo.lab.comparison import plots, results
from zoo.lab.comparison.forecast import TOLERANCE
from zoo.lab.comparison.results import Result
from zoo.lab.comparison.schedule import Comparison
from zoo.lab.comparison.tuning import Confirmation
from zoo.lab.comparison.variant import Variant, options_of
from zoo.lab.statistics import POWER
from zoo.lab.tables import Section, Table, write_csv, write_latex, write_sections
from zoo.values import dump_yaml

_UNITS = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds of training"}
_OPTIONAL_FILES = ("tuning.png", "tuning.pdf", "ladder.png", "ladder.pdf", "ladder.csv", "forecast.csv", "forecast.tex")
_SIZES = {"d_model": "{}", "n_layers": "{}", "n_heads": "{}", "steps": "{:,}", "epochs": "{:.2f}"}
_COSTS = {  # a column of results.csv -> its title and layout in the report
    "parameters": ("parameters", "{:,}"),
    "active_parameters": ("active", "{:,}"),
    "steps": ("steps", "{:,}"),
    "tokens": ("tokens", "{:,}"),
    "flops": ("FLOPs", "{:.2e}"),
    "cache_bytes_per_token": ("cache/token", "{:,} B"),
    "tokens_per_second": ("tokens/s", "{:,}"),
}


def write_report(comparison: Comparison) -> str:
    """Write every file, and return the report as plain text."""
    out, rungs, metric = comparison.out, comparison.rungs, comparison.metric
    for name in _OPTIONAL_FILES:  # left by an earlier command with other flags
        (out / name).unlink(missing_ok=True)
    smallest = results.results(comparison, rungs[0])
    rows = results.ladder(comparison) if len(rungs) > 1 else smallest
    scores = _scores(rows, metric.name)
    write_csv(out / "results.csv", smallest)
    write_csv(out / "runs.csv", results.runs(comparison))
    write_latex(out / "results.tex", _by_setting(scores, rows, list(rungs[0][0].varied)))
    plots.curves(rungs[0], metric, out / "curves.png")

    sections = [Section("Comparison", scores, list(_notes(comparison, rows)), "curves.png")]
    if changes := [[row["variant"], row["settings"] or "nothing"] for row in smallest[1:]]:
        sections.append(Section("What differs from the baseline", [["variant", "changes"], *changes], []))
    if comparison.tune:
        plots.tuning(comparison, out / "tuning.png")
        for variant in comparison.variants:
            write_text(out / _config_name(variant), _tuned_config(variant))
        sections.append(Section("Tuned rates", _rates(comparison), list(_tuning_notes(comparison)), "tuning.png"))
    if len(rungs) > 1:
        write_csv(out / "ladder.csv", rows)
        sections.append(Section("Across sizes", _sizes(rows), list(_ladder_notes(comparison)), "ladder.png"))
        sections.append(_write_forecast(comparison))
    return write_sections(out / "report.md", sections)


def _shown(row: Result, name: str, layout: str) -> str:
    return "" if row[name] is None else layout.format(row[name], **row)


def _scores(rows: list[Result], metric: str) -> Table:
    """The main table. A cost gets a column if it is known for any variant, and does not repeat another."""
    costs = {name: cost for name, cost in _COSTS.items() if any(row[name] is not None for row in rows)}
    if "tokens" in costs:
        del costs["steps"]
    if all(row["active_parameters"] == row["parameters"] for row in rows):
        del costs["active_parameters"]
    table = [["variant", *(title for title, _ in costs.values()), metric, "difference (95%)", "verdict"]]
    for row in rows:
        verdict = row["verdict"] + (f" on {row['diverged']} of {row['seeds']} seeds" if row["diverged"] else "")
        if verdict == "within noise":
            verdict += f" (detectable gain {row['detectable_gain']:.4f})"
        cells = [row["variant"], *(_shown(row, name, layout) for name, (_, layout) in costs.items())]
        cells += [_shown(row, f"{metric}_mean", "{:.4f}") + _shown(row, f"{metric}_std", " ± {:.4f}")]
        cells += [_shown(row, "difference", "{:+.4f}") + _shown(row, "ci_low", " [{:+.4f}, {ci_high:+.4f}]")]
        table.append([*cells, verdict])
    return table


def _by_setting(scores: Table, rows: list[Result], varied: list[str]) -> Table:
    """The table with a column for each varied setting, and for a ladder's sizes, in place of the variants' names."""
    keys = varied + (["rung", "d_model", "n_layers", "n_heads"] if "rung" in rows[0] else [])
    first = [keys, *([_shown(row, key, "{}") for key in keys] for row in rows)]
    return [[*settings, *cells[1:]] for settings, cells in zip(first, scores, strict=True)]


def _notes(comparison: Comparison, rows: list[Result]) -> Iterator[str]:
    seeds, verdicts = comparison.seeds, results.n_verdicts(comparison)
    name, sign = comparison.metric
    meaning = f"{', in bits per byte' if name == 'val_bpb' else ''}; {'lower' if sign > 0 else 'higher'} is better."
    if seeds == 1:
        yield f"{name} is the final one{meaning} One seed cannot tell a gain from noise, so there is no verdict."
    else:
        yield f"{name} is the mean ± standard deviation over {seeds} seeds{meaning}"
    if seeds > 1 and verdicts > 1:
        yield f"The intervals are widened so that all {verdicts} verdicts hold together at 5%. More seeds narrow them."
    if any(row["verdict"] == "within noise" for row in rows):
        yield f"A true gain of the detectable size would have earned a verdict {POWER:.0%} of the time."
    if verdicts and not comparison.tune:
        yield "The rates were not tuned, so a verdict may only show which variant they suit. --tune tunes them."
    if any(row["tokens"] for row in rows):
        yield "Speeds are from a few steps of each variant with no other run beside it. The cache is in fp32."
    yield from _budget_notes(comparison)
    yield from comparison.warnings()
    variants = comparison.variants
    if unstated := sorted({name for variant in variants for name in variant.cost.unstated}):
        yield (
            f"In {', '.join(unstated)}, only matrix products, convolutions and attention count as FLOPs. "
            "To count other work, give the part a method flops(seq_len)."
        )
    if any(variant.cost.has_frozen_weights for variant in variants):
        yield "Frozen weights count as many FLOPs as trained ones, although their backward pass is cheaper."
    for variant in comparison.rungs[0]:
        if variant.breaches:
            checks = ", ".join(variant.breaches)
            yield f"Note: {variant.name} trained despite a breach of {checks}; its score may be too good."


def _budget_notes(comparison: Comparison) -> Iterator[str]:
    variants = comparison.variants
    if comparison.equal:
        yield f"Each variant got the baseline's {_UNITS[comparison.equal]}, to the nearest step."
    elif any(len({variant.tokens for variant in rung}) > 1 for rung in comparison.rungs):
        yield "The variants did not train on equal tokens."
    elif any(len({variant.steps for variant in rung}) > 1 and not rung[0].tokens for rung in comparison.rungs):
        yield "The variants did not train for equal steps."
    if any(variant.steps_reached < variant.steps for variant in variants):
        yield "Some runs stopped before max_steps. Tokens and FLOPs are those of each variant's shortest run."
    if len({variant.identity.values.get("data.tokenizer") for variant in variants}) > 1:
        yield "The tokenizers differ, so equal tokens are not equal text."
    if len(comparison.rungs) == 1 and any(variant.repeats_text for variant in variants):  # a ladder has its own warning
        epochs = max(variant.epochs for variant in variants)
        yield f"Runs read the training text up to {epochs:.1f} times, so a score also reflects overfitting."


def _rates(comparison: Comparison) -> Table:
    table = [["variant", "factor", "rates", "config"]]
    for variant in comparison.variants:
        rates = {key.removeprefix("model."): rate for key, rate in variant.rates(variant.doublings).items()}
        if not variant.uses_muon_lr:
            rates.pop("muon_lr", None)
        listed = ", ".join(f"{name} {rate:g}" for name, rate in rates.items())
        table.append([variant.name, f"{2.0**variant.doublings:g}", listed, _config_name(variant)])
    return table


def _tuning_notes(comparison: Comparison) -> Iterator[str]:
    yield "Each factor was chosen on a seed that the verdicts do not use."
    yield "The intervals are widened for the uncertainty of those choices."
    if len(comparison.rungs) > 1:
        yield "The first rung's factor serves all rungs."
    for variant, search in comparison.searches():
        if not search.is_inside:
            yield f"The search for {variant.name} ended at the grid's limit, so its rates are not tuned."
        elif isinstance(search, Confirmation) and not search.miss:
            yield f"{variant.name} confirms its factor: half and twice that do no better."
        elif isinstance(search, Confirmation):
            yield (
                f"{variant.name} does not confirm its factor: a factor of {2.0**search.best:g} scores "
                f"{search.miss:.4f} better. The intervals above the first rung are widened by that."
            )


def _config_name(variant: Variant) -> str:
    return f"tuned/{variant.label}.yaml"


def _tuned_config(variant: Variant) -> str:
    config = copy.deepcopy(variant.config)
    settings = variant.rates(variant.doublings) | variant.length(variant.steps) | {"trainer.default_root_dir": None}
    for key, value in (settings | variant.bases).items():
        section, name = key.split(".")
        options_of(config, section)[name] = value
    return dump_yaml(config)


def _sizes(rows: list[Result]) -> Table:
    table = [["variant", *_SIZES, "FLOPs that the baseline needs to match it (95%)"]]
    for row in rows:
        match = _shown(row, "compute_to_match", "{}")
        match += _shown(row, "compute_to_match_low", " [{}, {compute_to_match_high}]")
        table.append([row["variant"], *(_shown(row, name, layout) for name, layout in _SIZES.items()), match])
    return table if any(row["compute_to_match"] for row in rows) else [cells[:-1] for cells in table]


def _ladder_notes(comparison: Comparison) -> Iterator[str]:
    yield from results.trends(comparison)
    for variant in comparison.rungs[0]:
        if not variant.can_transfer:
            yield f"The rates of {variant} do not follow the size: model.base_width does not apply to its recipe."
    if len(comparison.ladders) > 1:
        yield "< and > mark a score that lies beyond those of the baseline's sizes."


def _write_forecast(comparison: Comparison) -> Section:
    """Write the forecast's files and the ladder's picture, and return its section of the report."""
    reasons = [results.cannot_forecast(comparison, sizes) for sizes in comparison.ladders]
    each = [
        [] if reason else results.forecast(sizes) for sizes, reason in zip(comparison.ladders, reasons, strict=True)
    ]
    plots.ladder(comparison, each, comparison.out / "ladder.png")
    notes = list(dict.fromkeys(filter(None, reasons)))
    if not (rows := [row for own in each for row in own]):
        return Section("Forecast", [], notes)

    table = [
        ["variant", "fitted on rungs", "FLOPs", "over the fitted", "predicted (95%)", "measured", "error", "verdict"]
    ]
    for row in rows:
        cells = [row["variant"], f"1 to {row['fitted_rungs']}", f"{row['flops']:.2e}"]
        cells += [f"{row['times_fitted_flops']:.1f}x"]
        cells += [f"{row['predicted']:.4f}" + _shown(row, "ci_low", " [{:.4f}, {ci_high:.4f}]")]
        table.append([*cells, _shown(row, "measured", "{:.4f}"), _shown(row, "error", "{:+.2%}"), row["verdict"]])
    write_csv(comparison.out / "forecast.csv", rows)
    write_latex(comparison.out / "forecast.tex", table)
    notes.append(f"A prediction holds if the measured score lies in its interval, and within {TOLERANCE:.0%} of it.")
    return Section("Forecast", table, notes + [_forecast_note(own[-1], comparison.metric.name) for own in each if own])


def _forecast_note(last: Result, metric: str) -> str:
    if last["verdict"] == "extrapolated":
        return (
            f"{last['variant']}: {metric} = {last['law']}, if it grows as on this ladder, on text that is not repeated."
        )
    if last["ci_low"] is None:
        reason = "an interval needs a second seed or a fifth rung"
    else:
        reason = "the corpus is too small" if last["verdict"] == "holds" else "the largest rung's prediction failed"
    return f"{last['variant']} is not extrapolated: {reason}."
