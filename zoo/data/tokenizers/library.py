"""Tokenizers of the `tokenizers` library: a trained BPE, or the one that came with a model."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, takewhile
from os.path import expanduser
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers as library

from zoo.data.tokenizers.base import BaseTokenizer
from zoo.data.tokenizers.files import END_OF_TEXT, choose_end_of_text, complete, end_candidates, parse, pipeline_of
from zoo.data.tokenizers.markers import Markers, with_aliases
from zoo.data.tokenizers.settings import TokenizerSettings
from zoo.errors import ZooError
from zoo.hub import fetch


class LibraryTokenizer(BaseTokenizer):
    """A tokenizer of the `tokenizers` library, with one of its tokens named as end-of-text."""

    def __init__(self, tokenizer: library.Tokenizer, end_of_text: int) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        # Sampling is for training a model on varied splits of a word. Here a text always gets the same ids.
        self.had_dropout = bool(getattr(tokenizer.model, "dropout", None))
        self._as_given = tokenizer.to_str() if self.had_dropout else None  # a run's identity holds a hash of this
        for sampling in ("dropout", "alpha"):
            if getattr(tokenizer.model, sampling, None):
                setattr(tokenizer.model, sampling, None)
        self._tokenizer, self.end_of_text = tokenizer, end_of_text
        self.vocab_size: int = max(tokenizer.get_vocab().values(), default=-1) + 1
        if type(end_of_text) is not int or not 0 <= end_of_text < self.vocab_size:
            raise ZooError(f"end_of_text is {end_of_text!r:.40}, which is none of the {self.vocab_size} ids.")
        probe = self._encode_a_word()
        self.start = tuple(probe.ids[: sum(takewhile(bool, probe.special_tokens_mask))])

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE. A small corpus may give it fewer tokens than `vocab_size`."""
        tokenizer = byte_level(library.models.BPE())
        trainer = library.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
        return cls(tokenizer, tokenizer.get_vocab()[END_OF_TEXT])

    @classmethod
    def open(cls, source: str, keep_start: bool = False) -> Self:
        """From a `tokenizer.json`, a model folder or a hub name. End-of-text is added if there is none.

        Set `keep_start` for a pretrained model's own tokenizer. A model that is trained here gets no start token.
        """
        source = expanduser(source)  # noqa: PTH111 (a hub name is no path)
        is_file = Path(source).is_file()
        settings = TokenizerSettings.read(str(Path(source).parent) if is_file else source, keep_start)
        # This file comes last, so finding it in the cache shows that the settings were fetched too.
        file = Path(source) if is_file else fetch(source, "tokenizer.json")
        if file is None:
            raise ZooError(f"{source} has no tokenizer.json.")
        tokenizer = parse(file)
        if keep_start:
            opened = cls(tokenizer, complete(tokenizer, settings, source))
            return opened.with_settings(replace(settings, pipeline=pipeline_of(file)))
        tokenizer.post_processor = None
        opened = cls(tokenizer, choose_end_of_text(tokenizer, end_candidates(settings, source)))
        return opened.with_settings(settings.for_a_new_model())

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """With `special_tokens`, a marker in the text is read as its token."""
        with _encoding():
            if special_tokens:
                return self._with_aliases.encode(self.markers.as_tokens(text), add_special_tokens=False).ids
            return self._for_text.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        with _encoding():
            return [np.array(one.ids, np.uint32) for one in self._for_text.encode_batch_fast(texts, False, False)]

    def lost_bytes(self, text: str) -> int:
        """How many of a text's bytes are dropped, or become the unknown token."""
        tokenizer, unknown = self._with_exact_offsets
        with _encoding():
            encoding = tokenizer.encode(text, add_special_tokens=False)
        kept = bytearray(len(text))
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token != unknown:
                kept[start:end] = b"\1" * (end - start)
        # Splitting on spaces drops them, but the start of the next word still stands for one.
        gaps = (text[slice(*gap.span())] for gap in re.finditer(b"\0+", kept))
        return sum(len(gap.encode()) - gap[-1].isspace() for gap in gaps)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def identity(self) -> dict[str, Any]:
        saved = self._as_given or self._tokenizer.to_str()
        # The same tokenizer.json gives a corpus other ids with start tokens, or with markers that are kept out of text.
        rules = {"rules": 2} if self.start or self._spells_markers else {}
        return {"kind": "tokenizers", "json": saved, "end_of_text": self.end_of_text} | rules

    def __getstate__(self) -> dict[str, Any]:
        """Aliases differ from one process to the next, so the copy that knows them is made again."""
        return {key: value for key, value in vars(self).items() if key != "_with_aliases"}

    @cached_property
    def markers(self) -> Markers:
        added = self._tokenizer.get_added_tokens_decoder()
        return Markers({token.content: number for number, token in added.items() if token.special})

    @property
    def _for_text(self) -> library.Tokenizer:
        return self._with_aliases if self._spells_markers else self._tokenizer

    @cached_property
    def _with_aliases(self) -> library.Tokenizer:
        return with_aliases(self._tokenizer, self.markers)

    @cached_property
    def _spells_markers(self) -> bool:
        """Whether plain text can reach a special token through the vocabulary itself, as in Unigram."""
        for text, token in self.markers.ids.items():
            with suppress(ZooError), _encoding():
                if token in self._tokenizer.encode(f"{text} {text}{text}", add_special_tokens=False).ids:
                    return True
        return False

    def as_library(self) -> library.Tokenizer:
        return self._tokenizer

    def _encode_a_word(self) -> library.Encoding:
        """With special tokens. A tokenizer that has no unknown token may fail on "a", but not on its own words."""
        for word in chain(["a"], map(self._tokenizer.id_to_token, range(self.vocab_size))):
            with suppress(ZooError), _encoding():
                return self._tokenizer.encode(word or "a")
        raise ZooError("The tokenizer can encode none of its own tokens.")

    @cached_property
    def _with_exact_offsets(self) -> tuple[library.Tokenizer, int | None]:
        """A copy with no post-processor, which may trim spaces off offsets; and the id of the unknown token."""
        saved = json.loads(self._for_text.to_str())
        exact = library.Tokenizer.from_str(json.dumps(saved | {"post_processor": None}))
        exact.encode_special_tokens = True
        name = saved["model"].get("unk_token")
        return exact, exact.token_to_id(name) if name else saved["model"].get("unk_id")


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # the library's own errors have no narrower class
            raise
        raise ZooError(f"The tokenizer cannot encode this text ({error}). Use one that covers it.") from None


def byte_level(model: library.models.Model) -> library.Tokenizer:
    tokenizer = library.Tokenizer(model)
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer
