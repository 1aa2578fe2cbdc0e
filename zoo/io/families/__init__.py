"""The families of transformers that zoo reads and writes. Each is one file: its config both ways, and its key table.

`family`, `table`, `settings` and `rotary` are what they are made with, and `llama` is the one that most build on.
"""

from zoo.io.families import (
    gemma2,
    gemma3_text,
    gpt2,
    gpt_neox,
    granite,
    llama,
    mistral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)
from zoo.io.families.family import Family

# A model that several families express equally well is exported as the first of them.
FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (
        gpt2,
        llama,
        mistral,
        qwen2,
        qwen3,
        gpt_neox,
        gemma2,
        gemma3_text,
        olmo2,
        olmo3,
        smollm3,
        phi3,
        granite,
    )
}
