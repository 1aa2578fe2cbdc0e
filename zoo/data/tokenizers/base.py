"""What both kinds of tokenizer share."""

from copy import copy
from dataclasses import asdict
from typing import Any, Self

from zoo.data.tokenizers.settings import TokenizerSettings


class BaseTokenizer:
    vocab_size: int
    end_of_text: int
    start: tuple[int, ...] = ()  # what a pretrained model expects ahead of a text, such as Llama's BOS
    settings = TokenizerSettings()

    @property
    def end(self) -> tuple[int, ...]:
        """What follows a document in a stream of text: nothing, if end-of-text is the next one's start token too."""
        return () if self.start[:1] == (self.end_of_text,) else (self.end_of_text,)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """Every token at which the model's generation stops."""
        ends = [self.end_of_text, *self.settings.end_ids]
        return tuple(dict.fromkeys(token for token in ends if 0 <= token < self.vocab_size))

    def with_settings(self, settings: TokenizerSettings) -> Self:
        other = copy(self)
        other.settings = settings
        return other

    def identity(self) -> dict[str, Any]:
        """What decides a corpus's ids. Token stores and runs are known by it."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """All of it, in plain values."""
        return self.identity() | ({} if self.settings == TokenizerSettings() else {"settings": asdict(self.settings)})
