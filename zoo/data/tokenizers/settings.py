"""What a model's files say of its tokenizer and of generation, kept as they are so that an export can repeat them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from zoo.errors import ZooError
from zoo.files import read_json
from zoo.hub import fetch, fetch_optional, names_in

TOKENIZER_CONFIG, GENERATION_CONFIG, TEMPLATE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
TOKEN_MAP, ADDED_TOKENS, MORE_TEMPLATES = "special_tokens_map.json", "added_tokens.json", "additional_chat_templates"
FILES = (TOKENIZER_CONFIG, TOKEN_MAP, ADDED_TOKENS, TEMPLATE, "chat_template.json", GENERATION_CONFIG)

# Older models keep these in config.json.
_GENERATION_KEYS = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"}
_GENERATION_KEYS |= {"max_length", "min_length", "num_beams", "suppress_tokens", "begin_suppress_tokens"}
_TOKEN_ID_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}


@dataclass(frozen=True)
class TokenizerSettings:
    files: dict[str, Any] = field(default_factory=dict)  # by name: parsed JSON, or a template's text
    config: dict[str, Any] = field(default_factory=dict)  # what config.json says; empty if no model came with them
    pipeline: dict[str, Any] = field(default_factory=dict)  # tokenizer.json as it came, apart from its vocabulary
    date: str | None = None  # the day that the chat template was given in training

    @classmethod
    def read(cls, source: str, with_model: bool) -> Self:
        """From a model folder or a hub name."""
        paths = {TOKENIZER_CONFIG: fetch(source, TOKENIZER_CONFIG)}
        paths |= fetch_optional(source, [*FILES[1:], "config.json"] if with_model else [TOKEN_MAP, TEMPLATE])
        if paths.get(TEMPLATE):
            paths |= fetch_optional(source, [n for n in names_in(source, MORE_TEMPLATES) if n.endswith(".jinja")])
        files = {name: _contents(name, path) for name, path in paths.items() if path}
        outer = files.pop("config.json", {})
        inner = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
        kept = _TOKEN_ID_KEYS | _GENERATION_KEYS | {"model_type", "tokenizer_class"}
        config = {key: value for each in (inner, outer) for key, value in each.items() if value is not None}
        return cls(files, {key: value for key, value in config.items() if key in kept})

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        """As in transformers, the older special_tokens_map.json counts only where the config lists no tokens."""
        config = self.files.get(TOKENIZER_CONFIG, {})
        return config if "added_tokens_decoder" in config else config | self.files.get(TOKEN_MAP, {})

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}. A chat template reads these."""
        config = self.tokenizer_config
        extra = config.get("extra_special_tokens")
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        texts = {key: token_text(value) for key, value in (named | (extra if isinstance(extra, dict) else {})).items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @property
    def token_ids(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.items() if key in _TOKEN_ID_KEYS}

    @property
    def generation(self) -> dict[str, Any]:
        from_config = {key: value for key, value in self.config.items() if key in _GENERATION_KEYS}
        return self.files.get(GENERATION_CONFIG, from_config | self.token_ids)

    @property
    def end_ids(self) -> list[int]:
        given = [each.get("eos_token_id") for each in (self.generation, self.config)]
        return [one for ids in given for one in (ids if isinstance(ids, list) else [ids]) if type(one) is int]

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. Files of their own go before the config's."""
        own = {name: text for name, text in self.files.items() if name.endswith(".jinja")}
        if own:
            return {"default" if name == TEMPLATE else Path(name).stem: text for name, text in own.items()}
        given = (self.files.get("chat_template.json", {}) | self.files.get(TOKENIZER_CONFIG, {})).get("chat_template")
        if isinstance(given, list):
            return {one.get("name"): one.get("template") for one in given if isinstance(one, dict)}  # type: ignore[misc]
        return given if isinstance(given, dict) else {"default": given} if given else {}

    def with_files(self, files: dict[str, Any]) -> Self:
        return replace(self, files=self.files | files)

    def with_templates(self, templates: dict[str, str]) -> Self:
        """With these in place of all earlier ones. llama.cpp would prefer a template that stayed in the config."""
        files = {name: x for name, x in self.files.items() if not name.endswith((".jinja", "chat_template.json"))}
        if config := files.get(TOKENIZER_CONFIG):
            files[TOKENIZER_CONFIG] = {key: value for key, value in config.items() if key != "chat_template"}
            if config.get("split_special_tokens"):  # transformers would split the template's markers
                files[TOKENIZER_CONFIG]["split_special_tokens"] = False
        paths = {name: f"{MORE_TEMPLATES}/{name}.jinja" for name in templates} | {"default": TEMPLATE}
        return replace(self, files=files | {paths[name]: text for name, text in templates.items()})

    def with_added_tokens(self, tokens: list[dict[str, Any]]) -> Self:
        """With this list, in the form of tokenizer.json, in each file that repeats it."""
        settings = replace(self, pipeline=self.pipeline | {"added_tokens": tokens}) if self.pipeline else self
        if "added_tokens_decoder" not in self.tokenizer_config:
            return settings
        by_id = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in tokens}
        return settings.with_files({TOKENIZER_CONFIG: self.files[TOKENIZER_CONFIG] | {"added_tokens_decoder": by_id}})

    def for_a_new_model(self) -> Self:
        """A model that only borrows the tokenizer keeps nothing but the chat format."""
        if not self.templates:
            return type(self)()
        listed = [{"name": name, "template": text} for name, text in self.templates.items()]
        template = self.templates["default"] if list(self.templates) == ["default"] else listed
        return type(self)({TOKENIZER_CONFIG: self.named_tokens | {"chat_template": template}})


def token_text(token: Any) -> Any:
    """A config gives a token as its text, or as an object with options."""
    return token.get("content", token) if isinstance(token, dict) else token


def _contents(name: str, path: Path) -> Any:
    try:
        return path.read_text("utf-8") if name.endswith(".jinja") else read_json(path)
    except UnicodeError:
        raise ZooError(f"{path} is not UTF-8 text.") from None
