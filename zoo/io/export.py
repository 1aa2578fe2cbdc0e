"""Writing a model as a Hugging Face folder, exactly or not at all."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer, first_token
from zoo.errors import ZooError
from zoo.files import atomic, write_json
from zoo.io.families import FAMILIES, Family, Settings, their_keys
from zoo.models.build import skeleton
from zoo.registry import Description, describe, flatten

_TRAINING_ONLY = ("dropout", "init", "activation_checkpointing")


def export(net: Decoder, tokenizer: Tokenizer, folder: str | Path) -> None:
    """Write weights, config and tokenizer into a new or empty folder, as a GPT-2 or a Llama that transformers opens."""
    target = Path(folder).resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ZooError(f"{folder} already exists. Name a new or empty folder.")
    if target == Path.cwd():  # which the finished folder would replace
        raise ZooError("The export cannot go into the current folder. Name a new one.")
    ours = _settings(description_of(net))
    name, config, description = _choose_family(ours)
    family, end = FAMILIES[name], tokenizer.end_of_text
    tokens = {"bos_token_id": first_token(tokenizer), "eos_token_id": end}
    padding = list(range(tokenizer.vocab_size, ours["vocab_size"]))
    library_tokenizer = tokenizer.as_library()

    with atomic(target) as partial:
        partial.mkdir()
        save_file(_their_weights(net, family, description), partial / "model.safetensors", metadata={"format": "pt"})
        identity = {"model_type": name, "architectures": [family.architecture]}
        write_json(partial / "config.json", identity | config | tokens | {"dtype": "float32"})
        write_json(
            partial / "generation_config.json", tokens | {"pad_token_id": end, "suppress_tokens": padding or None}
        )
        library_tokenizer.save(str(partial / "tokenizer.json"))
        write_json(
            partial / "tokenizer_config.json",
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": library_tokenizer.id_to_token(first_token(tokenizer)),
                "eos_token": library_tokenizer.id_to_token(end),
                "split_special_tokens": True,  # text that spells a special token stays text
                "clean_up_tokenization_spaces": False,
                "model_input_names": ["input_ids", "attention_mask"],
                "model_max_length": net.context_length,
            },
        )


def _settings(description: Description) -> Settings:
    """A GPT's options, flattened, with one spelling for each architecture."""
    if description["class_path"] != "GPT":
        raise ZooError(f"No Hugging Face family can express a {description['class_path']}, only a GPT.")
    options = dict(description["init_args"])
    blocks = options.pop("blocks") or [options["block"]]
    if any(block != blocks[0] for block in blocks):
        raise ZooError("No Hugging Face family can express blocks that differ between layers.")
    net = flatten(options | {"block": blocks[0]})
    if net.get("block.attn") == "MultiHeadAttention":
        net |= {"block.attn": "GroupedQueryAttention", "block.attn.qk_norm": False, "block.attn.window": None}
    net["d_ff"] = net["d_ff"] or 4 * net["d_model"]
    net["block.attn.n_kv_heads"] = net.get("block.attn.n_kv_heads") or net["n_heads"]
    net["block.attn.head_dim"] = net.get("block.attn.head_dim") or net["d_model"] // net["n_heads"]
    return net


def _choose_family(ours: Settings) -> tuple[str, Settings, Description]:
    """The family whose config, read back, describes this model."""
    reasons = []
    for name, family in FAMILIES.items():
        config = family.to_config(ours)
        description = describe(family.to_model(config))
        theirs = _settings(description)
        lost = [key for key in ours if key in theirs and not _expressed(key, ours[key], theirs[key])]
        if not lost:
            return name, config, description
        reasons.append(f"  {name} cannot have {', '.join(f'{key} = {ours[key]}' for key in lost)}")
    raise ZooError("No Hugging Face family can express this model:\n" + "\n".join(reasons))


def _expressed(key: str, ours: object, theirs: object) -> bool:
    is_absent_term = key.endswith((".bias", ".gain")) and not ours  # exactly a bias of zero, or a gain of one
    return ours == theirs or key in _TRAINING_ONLY or is_absent_term


def _their_weights(net: Decoder, family: Family, description: Description) -> dict[str, Tensor]:
    def canonical(key: str) -> str:
        return key.replace("in_proj_", "qkv_proj.")

    settings = _settings(description)
    ours = {canonical(key): value.float().cpu() for key, value in net.state_dict().items()}
    kv_rows = settings["block.attn.n_kv_heads"] * settings["block.attn.head_dim"]
    weights = {}
    for key, blank in skeleton(description).state_dict().items():
        if key == "head.weight" and settings["tie_head"]:
            continue
        value = ours.get(canonical(key))
        if value is None:
            value = torch.full(blank.shape, 0.0 if key.endswith("bias") else 1.0)
        if family.transposed and key.startswith("blocks."):
            value = value.t()
        names = their_keys(family, key)
        rows = [len(value) - 2 * kv_rows, kv_rows, kv_rows] if len(names) == 3 else len(value) // len(names)
        for name, part in zip(names, value.split(rows), strict=True):
            prefix = "" if key == "head.weight" else family.prefix
            weights[prefix + name] = part.clone(memory_format=torch.contiguous_format)
    return weights
