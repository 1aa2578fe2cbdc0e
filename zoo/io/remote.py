"""An export that no family expresses: zoo's own description and weights, and a stub for transformers to open."""

import importlib
import inspect
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zoo.components.roles import Decoder, description_of, first_names
from zoo.errors import ZooError
from zoo.files import read_json, write_text
from zoo.io.checkpoint import description_in
from zoo.io.dtypes import float_dtype
from zoo.io.excerpts import excerpts
from zoo.io.weight_files import mapped_tensors, weight_files
from zoo.io.weights import write_tensors
from zoo.models.build import build_empty, build_with_weights
from zoo.plugins import load_plugins
from zoo.registry import PARTS, Description, is_built_in, options, register
from zoo.seeding import keeping_generators, seed_generators
from zoo.users_code import code_files
from zoo.values import coerce

MODEL_TYPE = "zoo"
FORMAT = 1

_STUB = '''"""Opens this model in transformers. It needs zoo, whose package is called decoder-zoo."""

from zoo.io.transformers_model import ZooConfig, ZooForCausalLM  # noqa: F401
'''
_TRIAL = """
import pathlib, sys, zoo.io.remote
folder = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(folder / "plugins"))
zoo.io.remote.load_users_parts(folder)
print("\\n", zoo.io.remote.sample_logits(folder).nan_to_num().tolist())
"""


def config_of(net: Decoder, vocab_size: int) -> dict[str, Any]:
    description = description_of(net)
    names = [part["class_path"] for part in _parts(description)]
    names += [name for name, cls in PARTS.items() if any(type(module) is cls for module in net.modules())]
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["ZooForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_zoo.ZooConfig", "AutoModelForCausalLM": "modeling_zoo.ZooForCausalLM"},
        "zoo_format": FORMAT,
        "net": description,
        "users_parts": {name: _module_of(PARTS[name]) for name in names if _is_users_part(name)},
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
    for name, source in excerpts([PARTS[name] for name in config["users_parts"]]).items():
        write_text(folder / "plugins" / name, source)
    if config["users_parts"]:
        _require_same_logits_elsewhere(folder)


def _require_same_logits_elsewhere(folder: Path) -> None:
    """Try the copied code in a new process: reading the source cannot find everything that a part depends on."""
    try:
        ours = sample_logits(folder).nan_to_num()
    except Exception:  # a part that runs only on a GPU cannot be tried
        return
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    command, env = [sys.executable, "-BPc", _TRIAL, str(folder)], os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    trial = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    if trial.returncode:
        problem = "fails: " + (trial.stderr.splitlines() or [f"exit status {trial.returncode}"])[-1]
    else:
        theirs = torch.tensor(json.loads(trial.stdout.splitlines()[-1]), dtype=ours.dtype)
        if torch.allclose(theirs, ours, rtol=0, atol=torch.finfo(ours.dtype).eps ** 0.5 * ours.std().item()):
            return
        problem = "gives other logits."
    raise ZooError(
        f"In a new process, the exported code of your parts {problem}\n"
        "Do they read a data file, or a value that a script sets? Make it an option or a buffer of the part."
    )


@torch.no_grad()
def sample_logits(folder: Path) -> torch.Tensor:
    """The exported model's logits after a fixed prompt."""
    config = read_json(folder / "config.json")
    with keeping_generators():
        seed_generators(0)
        net = read_model(str(folder), config, float_dtype(config["dtype"])).eval()
        return net(torch.randint(config["vocab_size"], (1, min(16, net.context_length))))[0, -1]


def read_model(source: str, config: dict[str, Any], dtype: torch.dtype) -> Decoder:
    """The model, from parts that are already registered. This runs no code from the folder and imports nothing."""
    description = read_description(source, config)
    stored = {name: tensor for path in weight_files(source) for name, tensor in mapped_tensors(path).items()}
    names = first_names(build_empty(description, dtype))
    tied = {key: stored[first] for key, first in names.items() if first in stored}
    return build_with_weights(description, tied | stored, dtype)


def read_description(source: str, config: dict[str, Any]) -> Description:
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
    return description


def load_users_parts(folder: Path) -> None:
    """Run the folder's copies of the user's files: for transformers under `trust_remote_code`, and to try an export."""
    load_plugins()
    config, plugins = read_json(folder / "config.json"), folder.absolute() / "plugins"
    if str(plugins) not in sys.path:
        sys.path.append(str(plugins))
    for name, module in config["users_parts"].items():
        imported = None if _is_users_part(name) else importlib.import_module(module)
        if not _is_users_part(name):  # the file leaves it to a script to register the class
            if not hasattr(imported, name):
                raise ZooError(f"{name} is in {plugins}, but another module named {module} hides it. Rename that one.")
            register(getattr(imported, name))
    classes = [PARTS[name] for name in config["users_parts"]]
    elsewhere = {name: file for name, file in code_files(classes).items() if not file.is_relative_to(plugins)}
    for name, source in excerpts(classes).items() if elsewhere else ():
        file, copy = elsewhere.get(name), plugins / name
        if file and not (copy.exists() and copy.read_bytes() in (source.encode(), file.read_bytes())):
            warnings.warn(f"The model uses {file}, which is not the exported code in {plugins}.", stacklevel=2)


def _is_users_part(name: str) -> bool:
    return name in PARTS and not is_built_in(PARTS[name])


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
