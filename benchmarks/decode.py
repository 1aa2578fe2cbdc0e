"""Greedy decoding of SmolLM2-135M at batch 1, against `generate` of transformers at the same dtype."""

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import zoo
from benchmarks.table import Row, show
from benchmarks.timing import median_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The history of the steam engine begins"
NEW_TOKENS = 64
ROUNDS = 7


def compare(dtype: torch.dtype) -> list[float]:
    """Our tokens per second and those of transformers, the time for the prompt included."""
    net, tokenizer = zoo.load(MODEL)
    net.to(dtype)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    reference.generation_config.eos_token_id = None  # both sides write every token
    prompt = tokenizer.encode(PROMPT)

    def ours() -> list[int]:
        return zoo.generate(net, [prompt], max_new_tokens=NEW_TOKENS, temperature=0.0)[0]

    @torch.inference_mode()
    def theirs(count: int = NEW_TOKENS) -> object:
        return reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)

    # Rounding can break a near-tie either way, after which two texts differ for good. So transformers reads our text,
    # and must find each token as likely as its own favourite.
    new = ours()
    with torch.inference_mode():
        logits = reference(torch.tensor([prompt + new[:-1]])).logits[0, -NEW_TOKENS:].float()
    tolerance = 1e-3 if dtype == torch.float32 else 0.5
    torch.testing.assert_close(logits[range(NEW_TOKENS), new], logits.amax(-1), rtol=0, atol=tolerance)

    theirs(4)  # the warm-up
    return [NEW_TOKENS / seconds for seconds in median_seconds([ours, theirs], ROUNDS)]


def measure() -> list[Row]:
    logging.disable_progress_bar()
    rows = []
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        ours, theirs = compare(dtype)
        label = f"Greedy decoding, SmolLM2-135M, {name}"
        rows.append(Row(label, f"{ours:.1f} tokens/s", f"{theirs:.1f} tokens/s", f"{ours / theirs:.2f}x"))
    return rows


if __name__ == "__main__":
    show(measure())
