"""Text to token ids and back. Text that merely spells a special token stays text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers as library

from zoo.errors import ZooError
from zoo.files import read_json
from zoo.hub import fetch

END_OF_TEXT = "<|endoftext|>"
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")


class ByteTokenizer:
    """A token is a byte of UTF-8, and 256 is end-of-text."""

    vocab_size = 257
    end_of_text = 256
    start: tuple[int, ...] = ()

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(bytes([i]) if i < 256 else END_OF_TEXT.encode() for i in ids).decode(errors="replace")

    def describe(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def as_library(self) -> library.Tokenizer:
        """The same ids from the `tokenizers` library, which is far too slow at this for anything but export."""
        # Its alphabet spells a printable byte as itself, and the others, in order, as the characters from 256 up.
        alphabet = set(library.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
        vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        tokenizer = _byte_level(library.models.BPE(vocab, merges=[]))
        tokenizer.add_special_tokens([END_OF_TEXT])
        return tokenizer


class LibraryTokenizer:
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
        # What a pretrained model expects ahead of a text, such as Llama's BOS. `encode` never adds it.
        self.start = tuple(probe.ids[: sum(takewhile(bool, probe.special_tokens_mask))])

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE. A small corpus may give it fewer tokens than `vocab_size`."""
        tokenizer = _byte_level(library.models.BPE())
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
        """From a `tokenizer.json`, a model folder or a hub name. End-of-text is added if there is none."""
        is_file = Path(source).is_file()
        file = Path(source) if is_file else fetch(source, "tokenizer.json")
        if file is None:
            raise ZooError(f"{source} has no tokenizer.json.")
        try:
            tokenizer = library.Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ZooError(f"{file} is not a tokenizer.json: {error}") from None

        if not keep_start:  # a model that is trained here never sees one
            tokenizer.post_processor = None
        settings = fetch(str(file.parent) if is_file else source, "tokenizer_config.json")
        named = read_json(settings).get("eos_token") if settings else None
        named = named.get("content", named) if isinstance(named, dict) else named
        if not isinstance(named, str | None):
            raise ZooError(f"{settings}: eos_token must be a token's text, but is {named!r:.40}.")
        candidates = [named or END_OF_TEXT, *_END_NAMES]
        name = next((name for name in candidates if tokenizer.token_to_id(name) is not None), END_OF_TEXT)
        tokenizer.add_special_tokens([name])
        return cls(tokenizer, tokenizer.get_vocab()[name])

    def encode(self, text: str) -> list[int]:
        with _encoding():
            return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        with _encoding():
            return [np.array(one.ids, np.uint32) for one in self._tokenizer.encode_batch_fast(texts, False, False)]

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

    def describe(self) -> dict[str, Any]:
        saved = self._as_given or self._tokenizer.to_str()
        return {"kind": "tokenizers", "json": saved, "end_of_text": self.end_of_text}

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
        saved = json.loads(self._tokenizer.to_str())
        copy = library.Tokenizer.from_str(json.dumps(saved | {"post_processor": None}))
        copy.encode_special_tokens = True
        name = saved["model"].get("unk_token")
        return copy, copy.token_to_id(name) if name else saved["model"].get("unk_id")


Tokenizer = ByteTokenizer | LibraryTokenizer


def first_token(tokenizer: Tokenizer) -> int:
    """What an empty prompt starts from."""
    return tokenizer.start[0] if tokenizer.start else tokenizer.end_of_text


def rebuild(description: Any) -> Tokenizer:
    """The reverse of a tokenizer's `describe`."""
    kind = description.get("kind") if isinstance(description, dict) else None
    if kind == "bytes":
        return ByteTokenizer()
    if kind != "tokenizers":
        raise ZooError(f"The stored tokenizer's kind is {kind!r:.40}, not bytes or tokenizers.")
    try:
        return LibraryTokenizer(library.Tokenizer.from_str(description.get("json")), description.get("end_of_text"))
    except Exception as error:  # the library raises nothing narrower
        raise ZooError(f"The stored tokenizer cannot be read: {error}") from None


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # the library's own errors have no narrower class
            raise
        raise ZooError(f"The tokenizer cannot encode this text ({error}). Use one that covers it.") from None


def _byte_level(model: library.models.Model) -> library.Tokenizer:
    tokenizer = library.Tokenizer(model)
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer
