"""Preparing 1 GB of text as one file, against 100 MB: the time, the memory beyond the imports, and a second start.

python -m benchmarks.data
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import Row, show
from benchmarks.timing import peak_bytes, python
from zoo.training import TextData

TOKENIZERS = ("bytes", "openai-community/gpt2")


def prepare(path: str, tokenizer: str) -> None:
    before, started = peak_bytes(), time.perf_counter()
    assert len(TextData(path, tokenizer=tokenizer).store.train.tokens)
    print(time.perf_counter() - started, (peak_bytes() - before) / 1e6)


def in_new_process(path: Path, tokenizer: str) -> list[float]:
    return [float(word) for word in python("-m", "benchmarks.data", path, tokenizer)[1].split()]


def measure() -> list[Row]:
    source = TextData()
    megabyte, rows = source.tokenizer.decode(source.store.train.tokens[: 10**6].tolist()), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ZOO_CACHE"] = scratch
        for size in (100, 1000):
            with Path(scratch, f"{size}.txt").open("w", encoding="utf-8") as file:
                file.writelines([megabyte] * size)
        for tokenizer in TOKENIZERS:
            small, large, again = (in_new_process(Path(scratch, f"{n}.txt"), tokenizer) for n in (100, 1000, 1000))
            for name, ours, base in (
                ("1 GB against 100 MB", large, small),
                ("second start against first", again, large),
            ):
                cells = ("{:.1f} s, {:.0f} MB".format(*figures) for figures in (ours, base))
                rows.append(Row(f"{tokenizer}: {name}", *cells, f"{ours[0] / base[0]:.3g}"))
    return rows


if __name__ == "__main__":
    prepare(*sys.argv[1:]) if sys.argv[1:] else show(measure())
