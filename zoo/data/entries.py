"""What `data.path` names: one corpus or a weighted list of them, and the kind of each."""

import math
import re
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from zoo.data.conversation_store import ConversationStore, open_conversations, train_bpe_on_conversations
from zoo.data.conversations import FORMS, as_conversations, read
from zoo.data.corpus import Corpus
from zoo.data.store import TokenStore, open_store
from zoo.data.token_files import holds_tokens, open_token_files
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError, require_share, suggest

_TYPES: dict[str, Any] = {"path": str | Path, "val_path": str | Path, "name": str, "field": str, "encoding": str}
_TYPES |= {"weight": int | float, "val_share": int | float, "conversations": bool}


@dataclass(frozen=True)
class Entry:
    corpus: Corpus
    conversations: bool | None = None  # None leaves it to the first row
    weight: float = 1.0
    name: str = ""

    @cached_property
    def chats(self) -> Corpus | None:
        """The corpus, read as conversations, if that is what it holds."""
        if self.conversations is False or holds_tokens(self.corpus):
            return None
        chats = as_conversations(self.corpus, is_wanted=bool(self.conversations))
        if self.conversations and not chats:
            raise ZooError(f"{self.corpus} does not start with a conversation. A row needs {FORMS}.")
        return chats

    def open(self, tokenizer: Tokenizer, bpe_size: int | None) -> TokenStore | ConversationStore:
        """`bpe_size` says that `train_bpe` gave the tokenizer, and so has built a store of text already."""
        if holds_tokens(self.corpus):
            return open_token_files(self.corpus, tokenizer)
        if self.chats:
            return open_conversations(self.chats, tokenizer)
        return replace(open_store(self.corpus, bpe_size or tokenizer), tokenizer=tokenizer)

    def train_bpe(self, vocab_size: int) -> Tokenizer:
        if holds_tokens(self.corpus):
            raise ZooError(f"{self.corpus} is tokenised already. Set data.tokenizer to the tokenizer that wrote it.")
        if self.chats:
            return train_bpe_on_conversations(self.chats, vocab_size)
        return open_store(self.corpus, vocab_size).tokenizer

    def notes(self) -> list[str]:
        could_be_either = self.conversations is None and not (self.corpus.field or self.chats)
        if could_be_either and not holds_tokens(self.corpus) and as_conversations(self.corpus, is_wanted=True):
            return [f"The rows of {self.corpus} are conversations too. To train on those, set data.conversations true."]
        return []

    def system_prompt(self) -> str | None:
        """The one that the first conversations all have, if any."""
        sample = islice(read(self.chats.sources, self.chats.column), 100) if self.chats else ()
        firsts = {(one.messages[0]["role"], one.messages[0]["content"]) for one in sample}
        role, content = firsts.pop() if len(firsts) == 1 else (None, None)
        return content if role == "system" else None

    def options(self) -> dict[str, Any]:
        """What lists it again, from any folder."""
        own = {"name": self.name, "weight": self.weight, "conversations": self.conversations}
        return {key: value for key, value in (asdict(self.corpus.absolute()) | own).items() if value is not None}

    def listed(self, given: Any) -> Self:
        """An item of a mixture. What it leaves out is as in this entry."""
        given = {"path": given} if isinstance(given, str | Path) else given
        if not isinstance(given, dict) or not given.get("path"):
            raise ZooError(f"data.path lists {given!r:.60}. Write each corpus as {{path: web.txt, weight: 3}}.")
        values: dict[str, Any] = {"name": _name_of(str(given["path"]))}
        for key, value in given.items():
            if key not in _TYPES:
                raise ZooError(f"A corpus of data.path has no setting {key}. {suggest(str(key), _TYPES)}")
            if not isinstance(value, _TYPES[key] | None) or (key == "weight" and not 0 < (value or 0) < math.inf):
                raise ZooError(f"The {key} of {given['path']} in data.path cannot be {value!r:.40}.")
            if value is not None:
                values[key] = str(value) if isinstance(value, Path) else value
        corpus = replace(
            self.corpus, **{one.name: values.pop(one.name) for one in fields(Corpus) if one.name in values}
        )
        require_share(val_share=corpus.val_share)
        return replace(self, corpus=corpus, **values)


def mixture_of(listed: list[Any], defaults: Entry) -> list[Entry]:
    if defaults.corpus.val_path is not None:
        raise ZooError("In a mixture, each corpus has its own val_path: {path: web.txt, val_path: held-out.txt}.")
    entries = [defaults.listed(given) for given in listed]
    names = [entry.name for entry in entries]
    if not entries:
        raise ZooError("data.path is an empty list. Name a corpus.")
    for name in names:
        if names.count(name) > 1 or not re.fullmatch(r"[\w-]+", name):
            raise ZooError(f"A corpus of data.path is called {name!r}. Give each a name of its own, as in `name: web`.")
    return entries


def _name_of(path: str) -> str:
    """The file's name up to its first dot or wildcard, or else the nearest folder's."""
    starts = (re.match(r"[\w -]*", part) for part in reversed(Path(path).parts))
    return next(filter(None, (re.sub(" ", "_", start[0]).strip("_-") for start in starts if start)), "corpus")
