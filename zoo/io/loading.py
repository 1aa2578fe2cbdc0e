"""One way to open a model, wherever it comes from."""

from functools import partial
from pathlib import Path

import torch

from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer, first_token
from zoo.deferred import is_deferring, standing_for
from zoo.errors import ZooError
from zoo.files import local_path
from zoo.hub import pin
from zoo.io import checkpoint, huggingface
from zoo.io.dtypes import float_dtype, weight_dtype
from zoo.io.huggingface import model_files
from zoo.io.lora_base import ModelSource, find_base, record_base, stamps, weights_fingerprint
from zoo.io.peft.folder import AdapterFolder, is_adapter
from zoo.io.sharded import is_folder_of_shards
from zoo.kernels.int8 import dequantise, quantise
from zoo.models.build import build_empty, build_with_weights
from zoo.models.lora import is_of_adapter, merge
from zoo.models.vocabulary import grow_vocabulary
from zoo.plugins import load_plugins
from zoo.registry import Description


def load(source: str | Path, *, dtype: torch.dtype | str = torch.float32) -> tuple[Decoder, Tokenizer]:
    """A model and its tokenizer, on the CPU and in eval mode.

    Example:
        net, tokenizer = zoo.load("distilbert/distilgpt2")

    Args:
        source: A run folder, a checkpoint, a Hugging Face folder, or a hub name, which may end in `@revision`.
            A LoRA run or a PEFT adapter comes merged with its base.
        dtype: The weights' dtype, such as `torch.bfloat16` or "bfloat16". "int8" rounds the matrices to 8 bits, for
            inference, and computes in fp32.
    """
    load_plugins()
    net, tokenizer = _read(str(source), weight_dtype(dtype))
    net.used_vocab_size, net.start_token = tokenizer.vocab_size, first_token(tokenizer)
    net.source.fingerprint = weights_fingerprint(net)
    return net.eval(), tokenizer


def load_description(source: str) -> tuple[Description, Tokenizer]:
    """What `load` would build, and its tokenizer. No weights are downloaded but an adapter's."""
    if not (file := checkpoint_in(source)):
        if is_adapter(source):
            return AdapterFolder(source).read_description()
        return huggingface.read_description(*pin(source))
    saved = checkpoint.read(file, verified=False)
    return saved["net"], checkpoint.tokenizer_in(saved)


def load_base(saved: checkpoint.Checkpoint, file: str | Path, within: tuple[Path, ...] = ()) -> Decoder:
    """The model that the adapters in the checkpoint `file` were trained on, as it was then."""
    base, description = saved["lora"]["base"], checkpoint.description_in(saved)
    file = Path(file).resolve()
    place, dtype = find_base(base, file), float_dtype(base["dtype"])
    try:
        net, _ = _read(place, weight_dtype(base.get("loaded_as", dtype)), (*within, file))
    except ZooError as error:
        raise ZooError(f"This LoRA run holds only adapters, and its base {place} cannot be opened.\n{error}") from None
    if record_base(net.to(dtype))["fingerprint"] != base["fingerprint"]:
        raise ZooError(
            f"The base of this LoRA run, {place}, has changed since the adapters were trained on it.\n"
            "Put the model back as it was."
        )
    if "vocab_size" in (own := description_of(net))["init_args"]:  # rows for added tokens are no part of the base
        description["init_args"]["vocab_size"] = own["init_args"]["vocab_size"]
    if own != description:  # the run set a dropout rate or a longer context, and holds the buffers
        rebuilt = build_empty(description, dtype)
        rebuilt.load_state_dict(dict(net.named_parameters(remove_duplicate=False)), strict=False, assign=True)
        rebuilt.family, rebuilt.source = net.family, net.source
        net = rebuilt
    return net


def _read(name: str, dtype: torch.dtype, within: tuple[Path, ...] = ()) -> tuple[Decoder, Tokenizer]:
    """`within` holds the LoRA checkpoints whose base this is."""
    file, floats = checkpoint_in(name), torch.float32 if dtype is torch.int8 else dtype
    source = partial(ModelSource, as_given=name, loaded_as=str(dtype).removeprefix("torch."))
    if file:
        if file.resolve() in within:
            raise ZooError(f"{name} now holds the LoRA run itself.")
        location, path = str(local_path(name).resolve()), file.resolve()
        # Before reading, since a run that is training replaces the file.
        file_stamps = stamps(path.iterdir() if path.is_dir() else [path])
        net, tokenizer = _read_checkpoint(file, floats, within)
        net.source = source(location, path=path, stamps=file_stamps, base=net.source)
    elif is_adapter(name):
        folder = AdapterFolder(name)
        net, tokenizer = folder.read(floats)
        base = source(folder.base_location, path=folder.base_path, stamps=stamps(model_files(folder.base_path)))
        own_stamps = stamps(folder.files())
        net.source = source(folder.location, path=folder.path, stamps=own_stamps, base=base, is_peft_adapter=True)
    else:
        location, path = pin(name)
        net, tokenizer = huggingface.read(location, path, floats)
        net.source = source(location, path=path, stamps=stamps(model_files(path)))
    if dtype is torch.int8:
        quantise(net)
    net.has_learned_weights = True
    return net, tokenizer


def _read_checkpoint(file: Path, dtype: torch.dtype, within: tuple[Path, ...]) -> tuple[Decoder, Tokenizer]:
    saved = checkpoint.read(file)
    tokenizer, weights = checkpoint.tokenizer_in(saved), checkpoint.weights_in(saved)
    is_lora = "lora" in saved
    own = {key: value for key, value in weights.items() if not (is_lora and is_of_adapter(key))}
    if is_deferring():
        own = {key: standing_for(value) for key, value in own.items()}
    if checkpoint.base_in(saved):
        net = load_base(saved, file, within)
        grow_vocabulary(net, saved["net"]["init_args"].get("vocab_size", 0))
        dequantise(net)
        net.to(torch.promote_types(next(net.parameters()).dtype, dtype))  # a small update would vanish in bf16
        net.load_state_dict(own, strict=False)
    else:
        net = build_with_weights(checkpoint.description_in(saved), own, torch.float32 if is_lora else dtype)
        net.family = saved.get("family")
    if is_lora:
        merge(net, weights, saved["lora"]["scale"])
        net.to(dtype)
    return net, tokenizer


def checkpoint_in(source: str | Path) -> Path | None:
    """The checkpoint that a source names, or None for a Hugging Face model or adapter."""
    path = local_path(source)
    if not path.is_dir():
        return path if path.exists() else None
    if found := checkpoint.candidates(path):
        return found[0]
    if is_folder_of_shards(path):
        return path
    if not (path / "config.json").exists() and not is_adapter(str(path)):
        raise ZooError(f"{source} holds neither a run's checkpoints/last.ckpt nor a Hugging Face config.json.")
    return None
