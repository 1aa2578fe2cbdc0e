"""Reading a config file as people type it, and refusing what YAML would silently get wrong."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from zoo.errors import ZooError, suggest

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # with aliases written out

_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")


def presets() -> dict[str, Path]:
    return {path.name: path for path in sorted(PRESETS.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file here, or else the preset of that name."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    if preset := presets().get(name) or presets().get(f"{name}.yaml"):
        return preset
    choices = [*map(str, Path(name).parent.glob("*.y*ml")), *presets()]
    raise ZooError(f"The config {name} is neither a file nor a preset. {suggest(name, choices)}")


def read_config(name: str) -> dict[str, Any]:
    with find_config(name).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ZooError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes for a config.")
    config = parse_yaml(data, name)
    if not config:
        raise ZooError(f"The config {name} is empty. `zoo fit --config tiny_gpt.yaml --print_config` gives a start.")
    if not isinstance(config, dict):
        raise ZooError(f"{name} is not a config: it must hold settings such as `model:`, `data:` and `trainer:`.")
    return config


def number(text: str) -> Any:
    """`1e4` as an integer and `3e-4` as a float, where YAML sees text. Any other text stays as it is."""
    if not _EXPONENT.match(text):
        return text
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**63 else value


class _Loader(yaml.SafeLoader):
    def construct_number(self, node: Any) -> float:
        return number(node.value) if _EXPONENT.match(node.value) else self.construct_yaml_float(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def parse_yaml(data: bytes | str, name: str) -> Any:
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        if root is None:
            return None
        _inspect(root, loader, name)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "YAML allows no tab here. Use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ZooError(f"{name}, line {line}: {problem}.") from None
    except yaml.YAMLError:
        raise ZooError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ZooError(f"{name} nests too deeply. Keep a config under 100 levels.") from None


def _inspect(root: yaml.Node, loader: _Loader, name: str) -> None:
    """Refuse repeated keys, blank values and non-finite numbers."""
    queue, lines = [("", root)], dict[str, int]()
    for key, node in queue:
        place = f"{name}, line {node.start_mark.line + 1}: {key}"
        if len(queue) > MAX_VALUES or key.count(".") > 100:
            raise ZooError(f"{name} is past the limits for a config: {MAX_VALUES:,} values, 100 levels.")
        if isinstance(node, yaml.SequenceNode):
            queue += [(f"{key}.{index}", item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for label, value in node.value:
                inner, line = f"{key}.{label.value}".removeprefix("."), label.start_mark.line + 1
                if inner in lines:
                    raise ZooError(f"{name}, line {line}: {inner} is already set on line {lines[inner]}. Keep one.")
                lines[inner] = line
                queue.append((inner, value))
        elif key and node.tag.endswith(":null") and not node.value:
            raise ZooError(f"{place} is blank. Give it a value, or remove the line.")
        elif node.tag.endswith(":float") and not math.isfinite(loader.construct_object(node)):
            raise ZooError(f"{place} is {node.value}. Give a finite number.")
