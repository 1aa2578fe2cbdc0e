"""A command line with its config files, as one ordered list of settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zoo.cli.yaml_files import find_config, number, parse_yaml, read_config
from zoo.errors import ZooError
from zoo.plugins import load_plugins

_SECTIONS = ("model", "data", "trainer")


class Setting(NamedTuple):
    key: str  # dotted, as on the command line
    value: Any  # None also for a flag that was given without one
    source: str = ""  # the config file, if any


class Settings(list[Setting]):
    """Later settings override earlier ones. Reading them loads the plugins that they name."""

    def __init__(self, argv: list[str]) -> None:
        super().__init__()
        self.name, self.plugins = "run", list[str]()
        self.home: str | None = None  # the run folder whose config.yaml is among the configs
        for flag, value in _flags(argv):
            if flag in ("config", "c") and value:
                self.name = Path(value).stem
                self.add(read_config(value), value)
                if Path(value).name == "config.yaml" and any(map(Path.exists, _marks_of_a_run(Path(value).parent))):
                    self._move_to(Path(value).parent, value)
            elif flag in _SECTIONS and value:
                self.add({flag: parse_yaml(value, f"--{flag}") if "{" in value else read_config(value)}, f"--{flag}")
            elif flag == "plugin" and value:
                self.plugins.append(value)
            elif value or flag in ("h", "help", "print_config") or flag.endswith(".help"):
                self.append(Setting(flag, value and number(value)))
            else:
                raise ZooError(f"--{flag} is blank. Give it a value.")
        load_plugins(self.plugins)

    def add(self, config: dict[str, Any], source: str) -> None:
        for key, value in config.items():
            if key in _SECTIONS and isinstance(value, dict):
                self.extend(Setting(f"{key}.{name}", item, source) for name, item in value.items())
            elif key == "plugin":
                names = value if isinstance(value, list) else [value]
                self.plugins += [_beside(find_config(source), str(name)) for name in names if name is not None]
            else:
                self.append(Setting(str(key), value, source))

    def _move_to(self, folder: Path, source: str) -> None:
        """A run's own config means the folder that it lies in now, wherever the run was made."""
        self.home = str(folder)
        is_version_1 = not any(setting[::2] == ("model.schedule", source) for setting in self)
        here = {"trainer.default_root_dir": str(folder), "ckpt_path": str(folder / "checkpoints" / "last.ckpt")}
        for index, (key, value, origin) in enumerate(self):
            if origin == source and key in here and value is not None:
                self[index] = Setting(key, here[key], source)
            elif (
                origin == source and (key, value) == ("data.field", "text") and is_version_1
            ):  # it spelt out the default
                self[index] = Setting(key, None, source)

    def last(self, key: str) -> Any:
        return next((setting.value for setting in reversed(self) if setting.key == key), None)

    def has(self, *keys: str) -> bool:
        return any(setting.key in keys for setting in self)


def _flags(argv: list[str]) -> Iterator[tuple[str, str | None]]:
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise ZooError(f"{word} follows no option. A config goes after --config; a glob needs quotes.")
        flag, equals, value = word.lstrip("-").partition("=")
        if not equals and words and not words[0].startswith(("--", "-h", "-c")):
            equals, value = "=", words.pop(0)
        yield flag, value if equals else None


def _marks_of_a_run(folder: Path) -> list[Path]:
    return [folder / "run.json", folder / "checkpoints" / "last.ckpt"]


def _beside(config: Path, plugin: str) -> str:
    """A plugin file that a config names lies beside the config, if it is there."""
    return str(config.parent / plugin) if plugin.endswith(".py") and (config.parent / plugin).exists() else plugin
