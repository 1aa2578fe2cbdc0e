"""One way to open a model, wherever it comes from."""

from os.path import expanduser
from pathlib import Path

import torch

from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer, first_token
from zoo.errors import ZooError
from zoo.io import checkpoint, huggingface
from zoo.io.dtypes import float_dtype
from zoo.plugins import load_plugins


def load(source: str | Path, *, dtype: torch.dtype | str = torch.float32) -> tuple[Decoder, Tokenizer]:
    """A model and its tokenizer, on the CPU and in eval mode.

    Example:
        net, tokenizer = zoo.load("distilbert/distilgpt2")

    Args:
        source: A run folder, a `.ckpt` file, or a Hugging Face folder or hub name.
        dtype: That of the weights, such as `torch.bfloat16` or "bfloat16".
    """
    load_plugins()
    source = expanduser(source)  # noqa: PTH111 (a hub name is no path)
    file, dtype = checkpoint_in(source), float_dtype(dtype)
    net, tokenizer = checkpoint.unpack(checkpoint.read(file)) if file else huggingface.read(str(source), dtype)
    net.used_vocab_size, net.start_token = tokenizer.vocab_size, first_token(tokenizer)
    return (net if dtype is torch.float32 else net.to(dtype)).eval(), tokenizer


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
