"""llama.cpp as a baseline. Its `llama-bench` must be on the PATH; conda-forge has it, in the package llama.cpp."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import LlamaForCausalLM

FORMATS = ("F32", "BF16", "Q8_0")


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None and find_spec("gguf") is not None


def write(model: LlamaForCausalLM, file: Path, weights: str) -> None:
    """Write a GGUF file that is good for timing alone: it has no tokenizer, and keeps transformers' rotary layout."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType[weights if weight.dim() == 2 else "F32"]
        values = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(file: Path, n_tokens: int) -> float:
    """One run after a warm-up, with no prompt and on as many threads as torch takes."""
    flags = ["-m", file, "-t", torch.get_num_threads(), "-ngl", 0, "-p", 0, "-n", n_tokens, "-r", 1, "-o", "json"]
    output = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, text=True, check=True).stdout
    return json.loads(output)[0]["avg_ts"]
