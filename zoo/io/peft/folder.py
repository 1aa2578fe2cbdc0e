"""An adapter's folder or hub name, and the base that it belongs to."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.data.tokenizers.settings import FILES, GENERATION_CONFIG, MORE_TEMPLATES, TOKENIZER_CONFIG, TokenizerSettings
from zoo.errors import ZooError
from zoo.files import local_path, read_json
from zoo.hub import fetch, has_file, pin
from zoo.io import huggingface
from zoo.io.peft.adapter import Adapter
from zoo.io.peft.config import AdapterConfig
from zoo.io.weight_files import mapped_tensors
from zoo.registry import Description

CONFIG, WEIGHTS, BASE = "adapter_config.json", "adapter_model.safetensors", "base"

_OLDER_WEIGHTS = "adapter_model.bin"
_TOKENIZER_FILES = ("tokenizer.json", *FILES, f"{MORE_TEMPLATES}/*.jinja")


def is_adapter(source: str) -> bool:
    return has_file(source, CONFIG)


class AdapterFolder:
    """Reads the adapter and its base's config.json, but none of the base's weights."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.location, self.path = pin(source, CONFIG)
        with self._naming_errors():
            config = AdapterConfig(read_json(self.path / CONFIG))
            name, revision = config.get("base_model_name_or_path", ""), config.get("revision")
            self.named_base = f"{name}@{revision}" if revision and not local_path(name).exists() else name
            self.base_location, self.base_path = self._find_base()
            family, base = huggingface.family_and_description(read_json(self.base_path / "config.json"))
            self.adapter = Adapter(config, self._tensors(), family, base)

    def files(self) -> list[Path]:
        patterns = (CONFIG, WEIGHTS, _OLDER_WEIGHTS, *_TOKENIZER_FILES)
        return [file for pattern in patterns for file in self.path.glob(pattern)]

    def read(self, dtype: torch.dtype) -> tuple[Decoder, Tokenizer]:
        """The base with the adapter merged."""
        _, tokenizer = self.read_description()
        base, _ = huggingface.read(self.base_location, self.base_path, dtype)
        with self._naming_errors():
            return self.adapter.merged_into(base), tokenizer

    def read_description(self) -> tuple[Description, Tokenizer]:
        """The tokenizer is read from the base's files, with the adapter's own laid over them."""
        for location in (self.base_location, self.location):  # download them
            TokenizerSettings.read(location, with_model=location == self.base_location)
            fetch(location, "tokenizer.json")
        has_own_settings = (self.path / TOKENIZER_CONFIG).exists()
        from_base = ["config.json", *(("tokenizer.json", GENERATION_CONFIG) if has_own_settings else _TOKENIZER_FILES)]
        description = self.adapter.description
        with TemporaryDirectory() as both:
            Path(both, MORE_TEMPLATES).mkdir()
            for folder, patterns in ((self.base_path, from_base), (self.path, _TOKENIZER_FILES)):
                for file in (file for pattern in patterns for file in folder.glob(pattern)):
                    shutil.copyfile(file, both / file.relative_to(folder))
            try:
                return description, huggingface.read_tokenizer(both, description["init_args"]["vocab_size"])
            except ZooError as error:
                raise ZooError(str(error).replace(both, self.source)) from None

    def _find_base(self) -> tuple[str, Path]:
        """As in transformers, weights beside the adapter count in a folder, but not on the hub."""
        if local_path(self.source).is_dir():
            if (self.path / BASE / "config.json").exists():
                return pin(str(self.path / BASE))
            weights = [*self.path.glob("model*.safetensors"), *self.path.glob("pytorch_model*.bin")]
            if weights and (self.path / "config.json").exists():
                return pin(self.source)
        advice = f"Set base_model_name_or_path in its {CONFIG}, or put the base into its subfolder {BASE}/."
        if not self.named_base:
            raise ZooError(f"it names no base.\n{advice}")
        try:
            if is_adapter(self.named_base):
                raise ZooError(f"{self.named_base} is an adapter too.")
            return pin(self.named_base)
        except ZooError as error:
            raise ZooError(f"its base cannot be opened: {error}\n{advice}") from None

    def _tensors(self) -> dict[str, Tensor]:
        if file := fetch(self.location, WEIGHTS) or fetch(self.location, _OLDER_WEIGHTS):
            return mapped_tensors(file)
        raise ZooError(f"it has no {WEIGHTS}.")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except ZooError as error:
            raise ZooError(f"The adapter {self.source}: {error}") from None
        except (TypeError, AttributeError, ValueError, ArithmeticError, re.error) as error:
            raise ZooError(f"The adapter {self.source}: {CONFIG} holds a value of the wrong type ({error}).") from None
