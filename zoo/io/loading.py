"""One way to open a model, wherever it comes from."""

from os.path import expanduser
from pathlib import Path

import torch

from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer, first_token
from zoo.errors import ZooError
from zoo.io import checkpoint, huggingface
from zoo.io.dtypes import float_dtype, weight_dtype
from zoo.io.lora_base import find_base, note_source, weights_fingerprint
from zoo.kernels.int8 import quantise
from zoo.models.build import build_with_weights
from zoo.models.lora import is_of_adapter, merge
from zoo.plugins import load_plugins


def load(source: str | Path, *, dtype: torch.dtype | str = torch.float32) -> tuple[Decoder, Tokenizer]:
    """A model and its tokenizer, on the CPU and in eval mode.

    Example:
        net, tokenizer = zoo.load("distilbert/distilgpt2")

    Args:
        source: A run folder, a `.ckpt` file, or a Hugging Face folder or hub name. A LoRA run comes merged.
        dtype: That of the weights, such as `torch.bfloat16` or "bfloat16". "int8" rounds the matrices to 8 bits, for
            inference, and computes in fp32.
    """
    load_plugins()
    source = expanduser(source)  # noqa: PTH111 (a hub name is no path)
    dtype = weight_dtype(dtype)
    net, tokenizer = _read(source, torch.float32 if dtype is torch.int8 else dtype)
    if dtype is torch.int8:
        quantise(net)
    net.used_vocab_size, net.start_token = tokenizer.vocab_size, first_token(tokenizer)
    net.is_pretrained = True
    note_source(net, source)
    return net.eval(), tokenizer


def load_base(saved: checkpoint.Checkpoint, within: tuple[Path, ...] = ()) -> Decoder:
    """The model that a LoRA checkpoint's adapters were trained on, as it was then."""
    base, description = saved["lora"]["base"], checkpoint.description_in(saved)
    source, dtype = find_base(base), float_dtype(base["dtype"])
    try:
        net, _ = _read(source, dtype, within)
    except ZooError as error:
        raise ZooError(f"This LoRA run holds only adapters, and its base {source} cannot be opened.\n{error}") from None
    if weights_fingerprint(net) != base["fingerprint"]:
        raise ZooError(
            f"The base of this LoRA run, {source}, has changed since the adapters were trained on it.\n"
            "Put the model back as it was."
        )
    if description_of(net) != description:  # the run may have set a dropout rate
        family, net = net.family, build_with_weights(description, net.state_dict(), dtype)
        net.family = family
    net.is_pretrained = True
    note_source(net, source)
    return net


def _read(source: str | Path, dtype: torch.dtype, within: tuple[Path, ...] = ()) -> tuple[Decoder, Tokenizer]:
    """`within` holds the LoRA checkpoints whose base this is."""
    if not (file := checkpoint_in(source)):
        return huggingface.read(str(source), dtype)
    if file.resolve() in within:
        raise ZooError(f"{source} now holds the LoRA run itself.")
    saved = checkpoint.read(file)
    tokenizer, weights = checkpoint.tokenizer_in(saved), checkpoint.weights_in(saved)
    own = {key: value for key, value in weights.items() if not ("lora" in saved and is_of_adapter(key))}
    if checkpoint.base_in(saved):
        net = load_base(saved, (*within, file.resolve()))
        net.to(torch.promote_types(next(net.parameters()).dtype, dtype))  # a small update would vanish in bf16
        net.load_state_dict(own, strict=False)
    else:
        net = build_with_weights(checkpoint.description_in(saved), own, torch.float32 if "lora" in saved else dtype)
        net.family = saved.get("family")
    if "lora" in saved:
        merge(net, weights, saved["lora"]["scale"])
    return net.to(dtype) if "lora" in saved else net, tokenizer


def checkpoint_in(source: str | Path) -> Path | None:
    """The checkpoint that a source names, or None for a Hugging Face model."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return path if path.exists() else None
    if found := checkpoint.candidates(path):
        return found[0]
    if not (path / "config.json").exists():
        raise ZooError(f"{source} holds neither a run's checkpoints/last.ckpt nor a Hugging Face config.json.")
    return None
