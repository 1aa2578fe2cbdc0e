"""Training on Lightning: `fit(LanguageModel(net), TextData(path), max_steps=500)`."""

from zoo.training.datamodule import TextData
from zoo.training.fitting import fit
from zoo.training.module import LanguageModel

__all__ = ["LanguageModel", "TextData", "fit"]
