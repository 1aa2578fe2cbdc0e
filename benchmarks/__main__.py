"""The CPU benchmarks of speed, one after another: `make bench DATA=tinyshakespeare.txt`."""

import sys
from pathlib import Path

from benchmarks import (
    block,
    compare,
    compiled_decode,
    compiled_experts,
    decode,
    long_context,
    lora,
    loss_memory,
    mixers,
    overhead,
    presets,
    startup,
    whisper,
)
from benchmarks.table import show

text = sys.argv[1] if len(sys.argv) > 1 else None
if not text:
    print("The presets are left out. For them, add DATA=tinyshakespeare.txt; see docs/performance.md.\n")
elif Path(text).is_file():
    show(presets.measure(text, picture="docs/time-to-loss.png"))
else:
    sys.exit(f"{text} does not exist.")
decoding = (decode, compiled_decode, compiled_experts, whisper)
for benchmark in (overhead, startup, block, mixers, *decoding, lora, long_context, loss_memory):
    show(benchmark.measure())
show(compare.measure(text))
