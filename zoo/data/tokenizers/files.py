"""A tokenizer.json, completed from the files beside it as transformers would complete it."""

import json
from pathlib import Path
from typing import Any

import tokenizers as library

from zoo.data.tokenizers.settings import ADDED_TOKENS, TOKENIZER_CONFIG, TokenizerSettings, token_text
from zoo.errors import ZooError

END_OF_TEXT = "<|endoftext|>"
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def parse(file: Path) -> library.Tokenizer:
    try:
        return library.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ZooError(f"{file} is not a tokenizer.json: {error}") from None


def pipeline_of(file: Path) -> dict[str, Any]:
    return {key: value for key, value in json.loads(file.read_text("utf-8-sig")).items() if key != "model"}


def choose_end_of_text(tokenizer: library.Tokenizer, candidates: list[Any]) -> int:
    """Make the first candidate that the tokenizer has its end-of-text. If it has none, one is added."""
    name = next((name for name in candidates if name and tokenizer.token_to_id(name) is not None), END_OF_TEXT)
    tokenizer.add_special_tokens([name])
    return tokenizer.get_vocab()[name]


def end_candidates(settings: TokenizerSettings, source: str) -> list[str | None]:
    named = token_text(settings.files.get(TOKENIZER_CONFIG, {}).get("eos_token"))
    if not isinstance(named, str | None):
        raise ZooError(f"{source}, {TOKENIZER_CONFIG}: eos_token must be a token's text, but is {named!r:.40}.")
    return [named, *_END_NAMES]


def complete(tokenizer: library.Tokenizer, settings: TokenizerSettings, source: str) -> int:
    """Apply what a pretrained model's other files say, and return the id of end-of-text."""
    try:
        tokenizer.add_tokens(_missing_tokens(tokenizer, settings))
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise ZooError(f"{source}: the tokenizer's settings list their tokens wrongly ({error}).") from None
    _split_like_llama(tokenizer, settings)
    # The embedding has no row for a new token, so try every candidate before one is added.
    named, usual = settings.named_tokens, end_candidates(settings, source)
    by_id = [tokenizer.id_to_token(token) for token in settings.end_ids if 0 <= token < 2**32]
    return choose_end_of_text(tokenizer, [named.get("eos_token"), *usual, *by_id, named.get("sep_token"), "[SEP]"])


def _missing_tokens(tokenizer: library.Tokenizer, settings: TokenizerSettings) -> list[library.AddedToken]:
    config = settings.tokenizer_config
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [*settings.named_tokens.values(), *(map(token_text, extra) if isinstance(extra, list) else ())]
    older = {
        token: {"content": text, "special": text in special, "normalized": text not in special}
        for text, token in settings.files.get(ADDED_TOKENS, {}).items()
    }
    listed = config.get("added_tokens_decoder", older)
    wanted = [listed[token] for token in sorted(listed, key=int)]
    wanted += [{"content": text, "special": True, "normalized": False} for text in special]

    known, missing = {token.content for token in tokenizer.get_added_tokens_decoder().values()}, []
    for token in wanted:
        if token["content"] not in known:
            known.add(token["content"])
            missing.append(library.AddedToken(**{key: token[key] for key in _TOKEN_OPTIONS if key in token}))
    return missing


def _split_like_llama(tokenizer: library.Tokenizer, settings: TokenizerSettings) -> None:
    """transformers' LlamaTokenizer goes by its config, not by tokenizer.json, on a space after a special token."""
    config = settings.tokenizer_config
    is_llama = settings.config.get("model_type") == "llama" and getattr(tokenizer.model, "byte_fallback", False)
    if is_llama and config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
