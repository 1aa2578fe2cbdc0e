"""Writing a LoRA run as an adapter with which peft gives the same logits."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from zoo.components.roles import Decoder, description_of
from zoo.data.tokenizers import Tokenizer
from zoo.deferred import defer_weights, in_memory
from zoo.errors import ZooError
from zoo.files import atomic, read_json, write_json
from zoo.io import checkpoint, huggingface
from zoo.io.export import canonical, convert, export, new_folder, require_finite
from zoo.io.families import FAMILIES
from zoo.io.families.family import Family
from zoo.io.loading import checkpoint_in, load
from zoo.io.lora_base import ModelSource, require_unchanged, weights_fingerprint
from zoo.io.peft.contents import adapter_contents
from zoo.io.peft.factors import PREFIX, Factors, as_out_in, views_in_transformers
from zoo.io.peft.folder import BASE, CONFIG, WEIGHTS, AdapterFolder
from zoo.io.tensor_files import write_file
from zoo.io.tokenizer_export import write_tokenizer
from zoo.models.build import skeleton
from zoo.models.lora import SUFFIX, projections


@torch.no_grad()
def export_adapter(source: str, folder: str | Path, dtype: torch.dtype = torch.float32) -> str:
    """Write the adapters of a LoRA run, and of any below it, as one. Returns the name of the base that it needs."""
    target = new_folder(folder)
    with defer_weights():
        merged, tokenizer = load(source)
    require_finite(merged, dtype)
    *adapters, root = _chain(merged.source)
    if not adapters:
        raise ZooError(f"{source} is no LoRA run on a stored base, so it has no adapter. Export it without --adapter.")

    with atomic(target) as partial:
        partial.mkdir()
        base, location = _base_for_peft(root, _origin_of_base(adapters[-1]), partial / BASE)
        family, location = FAMILIES[base.family], location or str(target / BASE)
        updates = defaultdict(list)
        for adapter in reversed(adapters):
            for name, update in _updates_of(adapter, base, family):
                updates[name].append(update)
        tensors, options = adapter_contents(updates, merged, base, family)
        name, _, commit = (location, "", "") if Path(location).is_absolute() else location.partition("@")
        write_json(partial / CONFIG, options | {"base_model_name_or_path": name, "revision": commit or None})
        layout = {PREFIX + key: torch.empty(value.shape, dtype=dtype, device="meta") for key, value in tensors.items()}
        write_file(partial / WEIGHTS, layout, lambda key: tensors[key.removeprefix(PREFIX)])
        n_rows = description_of(merged)["init_args"]["vocab_size"]
        # With no config.json beside it, no family chooses the tokenizer's class.
        write_tokenizer(tokenizer, partial, "", n_rows, merged.context_length)
        require_unchanged(adapters[0])
    return location


def _chain(source: ModelSource) -> list[ModelSource]:
    """A source, its base, and so on down to a model that holds all its weights."""
    if source.loaded_as == "int8":
        raise ZooError("These adapters were trained on an int8 base, which peft lacks. Export without --adapter.")
    return [source, *(_chain(source.base) if source.base else [])]


def _origin_of_base(adapter: ModelSource) -> str:
    """Where the base was before a run kept a copy of it."""
    if adapter.is_peft_adapter:
        return AdapterFolder(str(adapter.path)).named_base
    return checkpoint.read(adapter.path, verified=False)["lora"]["base"]["source"]


def _base_for_peft(root: ModelSource, origin: str, spare: Path) -> tuple[Any, str | None]:
    """The base and where transformers finds it. If that is nowhere, it is exported to `spare`."""
    base, tokenizer = _open(root.path)
    if location := _location_in_transformers(base, origin):
        return base, location
    try:
        family = convert(base, tokenizer, None).family
    except ZooError as error:
        raise ZooError(f"peft needs a base that transformers opens. {error}") from None
    export(base, tokenizer, spare, family=family.name)
    return _open(spare)[0], None


def _open(path: Path) -> tuple[Decoder, Tokenizer]:
    """Without any adapter that lies beside the weights."""
    with defer_weights():
        return load(path) if checkpoint_in(path) else huggingface.read(str(path), path, torch.float32)


def _location_in_transformers(base: Decoder, origin: str) -> str | None:
    """None if the origin is gone or changed, or is a run or a multimodal model, whose weights have other names."""
    try:
        with defer_weights():
            found, _ = load(origin)
    except ZooError:
        return None
    config = found.source.path / "config.json"
    is_of_family = config.exists() and read_json(config).get("model_type") == base.family
    is_same = found.source.fingerprint == weights_fingerprint(base) and description_of(found) == description_of(base)
    return found.source.location if is_of_family and is_same else None


def _updates_of(adapter: ModelSource, base: Decoder, family: Family) -> list[tuple[str, Factors]]:
    if adapter.is_peft_adapter:
        return list(AdapterFolder(str(adapter.path)).adapter.updates.items())
    saved = checkpoint.read(adapter.path, verified=False)
    weights, ours = checkpoint.weights_in(saved), {}
    for name in (key.removesuffix(f"{SUFFIX}.A") for key in weights if key.endswith(f"{SUFFIX}.A")):
        A, B = (in_memory(weights[f"{name}{SUFFIX}.{factor}"]) for factor in "AB")
        ours[canonical(name)] = Factors(A, B, saved["lora"]["scale"])
    return _under_their_names(ours, base, family)


def _under_their_names(ours: dict[str, Factors], base: Decoder, family: Family) -> list[tuple[str, Factors]]:
    """Our updates under transformers' names. A weight that joins several of ours gets an update for each.

    A family's table splits and reorders the rows of a weight, and B needs the same treatment. So we apply the table to
    a model in which each projection is replaced by its B. An extra column says which update a row belongs to, or -1.
    """
    net, updates = skeleton(description_of(base)), list(ours.values())
    numbers = {name: number for number, name in enumerate(ours)}
    for name in projections(net):
        number, rows = numbers.get(canonical(name), -1), net.get_parameter(name).shape[:-1]
        B = updates[number].B if number >= 0 else torch.zeros(*rows, updates[0].B.size(-1))
        path, _, attribute = name.rpartition(".")
        setattr(net.get_submodule(path), attribute, nn.Parameter(F.pad(B, (0, 1), value=number)))

    theirs = []
    for name, view in views_in_transformers(net, family).items():
        if len(view.shape) > 1 and not (marked := as_out_in(view).contiguous()).is_meta:
            B, owners = marked[..., :-1], marked[..., -1:]
            for number in owners[owners >= 0].unique().int().tolist():
                theirs.append((name, updates[number]._replace(B=B * (owners == number))))
    return theirs
