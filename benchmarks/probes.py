"""Three published separations, through the commands: `python -m benchmarks.probes [TEXT] [--out FOLDER]`."""

import argparse
import csv
import io
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.table import Row, show
from zoo.cli import main

DELTA_NET = "{n_layers: 1, positions: NoPositions, block.attn: GatedDeltaNet, block.attn.negative_eigenvalues: %s}"


def zoo(*argv: object) -> str:
    with redirect_stdout(io.StringIO()) as output:
        if status := main([str(word) for word in argv]):
            raise SystemExit(status)
    return output.getvalue()


def probe(out: Path, task: str, column: str, **nets: str) -> list[float]:
    configs = [out / f"{name}.yaml" for name in nets]
    for config, net in zip(configs, nets.values(), strict=True):
        config.write_text(f"model:\n  net: {net}\n")
    zoo("probe", *configs, "--tasks", task, "--out", out / task)
    with (out / task / "results.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def parity(out: Path) -> list[Row]:
    nets = {"negative": DELTA_NET % "true", "positive": DELTA_NET % "false"}
    nets["attention"] = "{n_layers: 2, positions: RotaryPositions}"
    negative, positive, attention = probe(out, "parity", "long_accuracy", **nets)
    name = "Parity at 4 times the length: GatedDeltaNet with negative eigenvalues, against"
    return [_row(f"{name} without", negative, positive), _row(f"{name} attention", negative, attention)]


def recall(out: Path) -> Row:
    two, one = probe(out, "recall", "accuracy", two_layers="{n_layers: 2}", one_layer="{n_layers: 1}")
    return _row("Recall: two layers of attention, against one", two, one)


def longer_context(out: Path, positions: str, text: str | None) -> Row:
    run, flags = out / positions, ["--data.path", text] if text else []
    flags += [f"--model.net.positions={positions}", "--model.net.context_length=32", "--model.net.d_model=64"]
    zoo("fit", "--config=tiny_gpt.yaml", *flags, "--trainer.max_steps=200", f"--trainer.default_root_dir={run}")
    scores = []
    for length in (256, 32):
        output = zoo("validate", run, f"--data.seq_len={length}", f"--plot={run}-{length}.png")
        scores.append(float(re.findall(r"val_bpb ([\d.]+)", output)[0]))
    return _row(f"{positions}: bits per byte at 8 times the training length, against at that length", *scores)


def _row(name: str, ours: float, baseline: float) -> Row:
    return Row(name, f"{ours:.3f}", f"{baseline:.3f}", f"{ours / baseline:.2f}")


def measure(out: Path, text: str | None) -> list[Row]:
    out.mkdir(parents=True, exist_ok=True)
    lengths = [longer_context(out, positions, text) for positions in ("ALiBiPositions", "RotaryPositions")]
    return [*parity(out), recall(out), *lengths]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="by default the standard library's source")
    parser.add_argument("--out", help="keeps the runs and their plots")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        show(measure(Path(args.out or scratch), args.text))
