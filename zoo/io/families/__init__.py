"""The families of transformers that zoo reads and writes. Each is one file: its config both ways, and its key table.

`family`, `table`, `settings` and `rotary` are what they are made with, and `llama` is the one that most build on.
"""

from zoo.io.families import (
    deepseek_v3,
    gemma2,
    gemma3_text,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5_text,
    qwen3_moe,
    qwen3_next,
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
        mixtral,
        qwen3_moe,
        qwen3_5_text,
        qwen3_next,
        lfm2,
        gpt_oss,
        deepseek_v3,
        mamba2,
    )
}
