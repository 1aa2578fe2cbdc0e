"""A comparison's table, as text, Markdown and CSV, and its plot."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo.files import atomic, write_text
from zoo.lab.comparison import Variant
from zoo.lab.statistics import paired_difference
from zoo.training.experiment import RULES, differences, is_code

_COLUMNS = ["variant", "settings", "parameters", "tokens", "tokens_per_second", "seeds", "diverged"]
_COLUMNS += ["val_bpb_mean", "val_bpb_std", "difference", "ci_low", "ci_high", "verdict"]


def write_report(variants: list[Variant], out: Path) -> str:
    """Write results.csv, report.md and curves.png, and return the table as plain text."""
    results = [_result(variant, variants[0]) for variant in variants]
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in result.items()} for result in results)
    write_text(out / "results.csv", text.getvalue())
    _plot(variants, out / "curves.png")

    table = [["variant", "parameters", "tokens", "tokens/s", "val_bpb", "difference (95%)", "verdict"]]
    table += [_cells(result) for result in results]
    changes = [(result["variant"], result["settings"] or "nothing") for result in results[1:]]
    notes = _notes(variants)
    markdown = [f"| {' | '.join(map(_escaped, row))} |" for row in (table[0], ["---"] * len(table[0]), *table[1:])]
    markdown += ["", *map(_escaped, notes), "", "What differs from the baseline:", ""]
    markdown += [f"- {_escaped(name)}: {_escaped(settings)}" for name, settings in changes]
    write_text(out / "report.md", "\n".join(["# Comparison", "", *markdown, "", "![Loss curves](curves.png)", ""]))

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table]
    return "\n".join([*lines, "", *(f"{name} changes {settings}" for name, settings in changes), "", *notes])


def _scores(variant: Variant) -> list[float]:
    return [variant.curve(seed)[-1]["val_bpb"] for seed in range(len(variant.folders)) if not variant.diverged(seed)]


def _result(variant: Variant, baseline: Variant) -> dict[str, Any]:
    seeds, scores, base = len(variant.folders), _scores(variant), _scores(baseline)
    changed = [key for key in differences(baseline.settings, variant.settings) if not is_code(key) and key != RULES]
    result: dict[str, Any] = {
        "variant": variant.name,
        "settings": "; ".join(f"{key}: {baseline.settings.get(key)} -> {variant.settings.get(key)}" for key in changed),
        "parameters": variant.parameters,
        "tokens": variant.tokens,
        "seeds": seeds,
        "diverged": seeds - len(scores),
    }
    if len(scores) < seeds:  # the seeds that survived would flatter it
        return result | {"verdict": "diverged"}
    ends = [variant.curve(seed)[-1] for seed in range(seeds)]
    result["tokens"] = round(min(end["tokens"] for end in ends))
    result["tokens_per_second"] = round(sum(end["tokens"] for end in ends) / sum(end["seconds"] for end in ends))
    result |= {
        "val_bpb_mean": float(np.mean(scores)),
        "val_bpb_std": float(np.std(scores, ddof=1)) if seeds > 1 else None,
    }
    if variant is baseline or len(base) < seeds:
        return result | {"verdict": "baseline" if variant is baseline else "no verdict"}
    difference = paired_difference(scores, base)
    if difference.margin is not None:
        result |= {"ci_low": difference.mean - difference.margin, "ci_high": difference.mean + difference.margin}
    return result | {"difference": difference.mean, "verdict": difference.verdict}


def _cells(result: dict[str, Any]) -> list[str]:
    def shown(name: str, layout: str) -> str:
        return "" if result.get(name) is None else layout.format(result[name], **result)

    return [
        result["variant"],
        *(shown(name, "{:,}") for name in ("parameters", "tokens", "tokens_per_second")),
        shown("val_bpb_mean", "{:.4f}") + shown("val_bpb_std", " ± {:.4f}"),
        shown("difference", "{:+.4f}") + shown("ci_low", " [{:+.4f}, {ci_high:+.4f}]"),
        result["verdict"] + (f" on {result['diverged']} of {result['seeds']} seeds" if result["diverged"] else ""),
    ]


def _notes(variants: list[Variant]) -> list[str]:
    seeds = len(variants[0].folders)
    notes = [f"val_bpb is the mean ± standard deviation over {seeds} seeds, in bits per byte; lower is better."]
    if seeds == 1:
        notes = ["val_bpb is in bits per byte. One seed cannot tell a gain from noise, so there is no verdict."]
    trained = [(v, v.curve(seed)[-1]["tokens"]) for v in variants for seed in range(seeds) if not v.diverged(seed)]
    if len({tokens for _, tokens in trained}) > 1:
        notes.append("The variants did not train on equal tokens.")
    if any(tokens < variant.tokens for variant, tokens in trained):
        notes.append("Some runs stopped before max_steps. The table gives each variant's fewest tokens.")
    if len({variant.settings["data.tokenizer"] for variant in variants}) > 1:
        notes.append("The tokenizers differ, so equal tokens are not equal text.")
    for variant in (variant for variant in variants if variant.breaches):
        notes.append(
            f"{variant.name} trained despite a breach of {', '.join(variant.breaches)}; its score may be too good."
        )
    return notes


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<|&$]|\](?=\()|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _plot(variants: list[Variant], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    lines, labels = [], []
    for index, variant in enumerate(variants):
        seeds = [seed for seed in range(len(variant.folders)) if not variant.diverged(seed)]
        curves = [[row for row in variant.curve(seed) if "val_bpb" in row] for seed in seeds]
        if not curves:
            continue
        bpb, tokens, seconds = (
            np.array([[row[name] for row in rows] for rows in zip(*curves, strict=False)])  # (points, seeds)
            for name in ("val_bpb", "tokens", "seconds")
        )
        for axes, x in ((by_tokens, tokens.mean(1)), (by_time, seconds.mean(1))):
            [line] = axes.plot(x, bpb.mean(1), ".-", color=f"C{index}")
            axes.fill_between(x, bpb.min(1), bpb.max(1), color=f"C{index}", alpha=0.25, linewidth=0)
        lines.append(line)
        labels.append(variant.name.replace("$", r"\$"))
    by_tokens.set(xlabel="tokens", ylabel="val_bpb (band: lowest to highest seed)")
    by_time.set(xlabel="seconds of training")
    by_time.legend(lines, labels)
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    with atomic(path) as partial:
        figure.savefig(partial, format="png")
