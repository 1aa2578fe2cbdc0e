"""An export that no family expresses: zoo's own description and weights, and a stub for transformers to open."""

import ast
import importlib
import importlib.util
import inspect
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from zoo.components.roles import Decoder, description_of, first_names
from zoo.errors import ZooError
from zoo.io.checkpoint import description_in
from zoo.io.weights import read_tensors, write_tensors
from zoo.models.build import build_empty, build_with_weights
from zoo.plugins import LIBRARY_FOLDERS
from zoo.registry import PARTS, Description, is_built_in, options, register
from zoo.values import coerce

MODEL_TYPE = "zoo"
FORMAT = 1

_STUB = '''"""Opens this model in transformers. It needs zoo, whose package is called decoder-zoo."""

from zoo.io.transformers_model import ZooConfig, ZooForCausalLM  # noqa: F401
'''


def config_of(net: Decoder, vocab_size: int) -> dict[str, Any]:
    description = description_of(net)
    if _shapes(build_empty(description)) != _shapes(net):
        raise ZooError("The model's weights do not fit its description. Was it changed after it was built?")
    names = [part["class_path"] for part in _parts(description)]
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["ZooForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_zoo.ZooConfig", "AutoModelForCausalLM": "modeling_zoo.ZooForCausalLM"},
        "zoo_format": FORMAT,
        "net": description,
        "users_parts": {name: _module_of(PARTS[name]) for name in names if not is_built_in(PARTS[name])},
        "vocab_size": vocab_size,
        "max_position_embeddings": net.context_length,
    }


def write_model(net: Decoder, config: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
    """Write the weights and the code. The folder already holds config.json."""
    weights = net.state_dict(keep_vars=True)
    tensors = {key: weights[key].detach() for key, first in first_names(net).items() if key == first}
    dtypes = {key: dtype if tensor.is_floating_point() else tensor.dtype for key, tensor in tensors.items()}
    write_tensors(tensors, dtypes, folder)
    (folder / "modeling_zoo.py").write_text(_STUB, encoding="utf-8")
    for name, file in _users_files(list(config["users_parts"].values())).items():
        copy = folder / "plugins" / _relative_path(name, file)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def read_model(source: str, config: dict[str, Any], dtype: torch.dtype) -> Decoder:
    """The model, from parts that are already registered. This runs no code from the folder and imports nothing."""
    if config.get("zoo_format") != FORMAT:
        raise ZooError(f"{source} has format version {config.get('zoo_format')}, not {FORMAT}. Upgrade zoo.")
    try:
        description = description_in({"net": config["net"], "users_parts": config["users_parts"]})
        for part in _parts(description):  # JSON has no tuples, and only text for keys
            known, given = options(PARTS[part["class_path"]]) if part["class_path"] in PARTS else {}, part["init_args"]
            for name in given.keys() & known.keys():
                given[name] = coerce(given[name], known[name].annotation)
    except (KeyError, TypeError, AttributeError) as error:
        raise ZooError(f"{source}: config.json does not describe a model ({error!r}).") from None
    stored = read_tensors(source)
    tied = {
        key: stored[first] for key, first in first_names(build_empty(description, dtype)).items() if first in stored
    }
    return build_with_weights(description, tied | stored, dtype)


def load_users_parts(folder: Path, config: dict[str, Any]) -> None:
    """Run the folder's copies of the user's files. Only transformers calls this, under `trust_remote_code=True`."""
    plugins = folder.absolute() / "plugins"
    if str(plugins) not in sys.path:
        sys.path.append(str(plugins))
    for name, module in config["users_parts"].items():
        if name not in PARTS or is_built_in(PARTS[name]):
            cls = getattr(importlib.import_module(module), name, None)
            if cls is None:
                raise ZooError(f"{name} is in {plugins}, but another module named {module} hides it. Rename that one.")
            if PARTS.get(name) is not cls:
                register(cls)
        for used, file in _users_files([PARTS[name].__module__]).items():
            copy = plugins / _relative_path(used, file)
            if not copy.exists() or copy.read_bytes() != file.read_bytes():
                warnings.warn(
                    f"{name} is built from {file}, which is not the exported code in {plugins}.", stacklevel=2
                )


def _shapes(net: Decoder) -> dict[str, Any]:
    weights: dict[str, Tensor] = net.state_dict()
    return {key: (first, weights[key].shape) for key, first in first_names(net).items()}


def _parts(value: Any) -> Iterator[Description]:
    if isinstance(value, dict) and "class_path" in value:
        yield value
        value = list(value["init_args"].values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)


def _module_of(cls: type) -> str:
    if cls.__module__ == "__main__" or getattr(inspect.getmodule(cls), cls.__name__, None) is not cls:
        raise ZooError(f"{cls.__name__} cannot be imported elsewhere. Define it at the top level of a file of its own.")
    return cls.__module__


def _users_files(modules: list[str]) -> dict[str, Path]:
    """The files of these modules and of those that they import, apart from zoo and what is installed."""
    files = {}
    queue = list(modules)
    for name in queue:
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None) or ""
        is_own = file.endswith(".py") and not file.startswith(LIBRARY_FOLDERS) and name.partition(".")[0] != "zoo"
        if module and is_own and name not in files:
            files[name] = Path(file)
            queue += [name.rpartition(".")[0], *_imports(module)]
    return files


def _imports(module: ModuleType) -> Iterator[str]:
    """The names of the modules that it may import."""
    for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _relative_path(module: str, file: Path) -> Path:
    path = Path(*module.split("."))
    return path / file.name if file.name == "__init__.py" else path.with_suffix(".py")
