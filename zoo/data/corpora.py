"""The corpora that `data.path` names: the settings of each, which files are whose, and what they hold."""

import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.data.conversations import FORMS, as_conversations
from zoo.data.corpus import Corpus
from zoo.data.token_rows import as_token_rows
from zoo.errors import ZooError, require_share, suggest

_TYPES: dict[str, Any] = {"path": str | Path, "val_path": str | Path, "name": str, "field": str, "encoding": str}
_TYPES |= {"weight": int | float, "val_share": int | float, "conversations": bool}


def from_list(listed: list[Any], defaults: Corpus) -> list[Corpus]:
    """The corpora of a mixture. What an item leaves out is as in `defaults`."""
    if defaults.val_path is not None:
        raise ZooError("In a mixture, each corpus has its own val_path: {path: web.txt, val_path: held-out.txt}.")
    if not listed:
        raise ZooError("data.path is an empty list. Name a corpus.")
    corpora = [_from_item({"path": item} if isinstance(item, str | Path) else item, defaults) for item in listed]
    for name, count in Counter(corpus.name for corpus in corpora).items():
        if count > 1 or not re.fullmatch(r"[\w-]+", name):
            raise ZooError(f"A corpus of data.path is called {name!r}. Give each a name of its own, as in `name: web`.")
    return corpora


def as_item(corpus: Corpus) -> dict[str, Any]:
    """The corpus as an item of `data.path`, with absolute paths."""
    own = {"name": corpus.name, "weight": corpus.weight, "conversations": corpus.conversations}
    return {key: value for key, value in (corpus.options() | own).items() if value is not None}


def resolve(corpora: list[Corpus]) -> list[Corpus]:
    """Each corpus with its kind, and without the files from which another takes its validation.

    A file that several corpora name goes to the one with the fewest files, unless all hold out the same part of it.
    """
    held_out = {source.path for corpus in corpora for source in corpus.files["val"]}
    names = [[source.path for source in corpus.files["train"]] for corpus in corpora]
    # Two corpora with the same `cut` hold out the same text.
    cuts = [None if one.files["val"] else hash((one.val_share, *own)) for one, own in zip(corpora, names, strict=True)]
    owners_cut: dict[Path, int | None] = {}
    for own, cut in sorted(zip(names, cuts, strict=True), key=lambda pair: len(pair[0])):
        owners_cut.update({name: cut for name in own if name not in owners_cut})

    resolved = []
    for corpus, own, cut in zip(corpora, names, cuts, strict=True):
        taken = frozenset(name for name in own if name in held_out or owners_cut[name] != cut)
        if taken and len(taken) == len(own):
            raise ZooError(
                f"The corpus {corpus.name} has no file of its own: another takes its validation from {own[0]}. "
                "List each file once, and raise its weight."
            )
        resolved.append(_with_kind(replace(corpus, without=taken) if taken else corpus))
    return resolved


def _with_kind(corpus: Corpus) -> Corpus:
    are_ids = {source.holds_ids for source in corpus.sources}
    if are_ids == {True}:
        return replace(corpus, kind="token files")
    if True in are_ids:
        odd = next(source.name for source in corpus.sources if source.holds_ids)
        raise ZooError(f"{odd} is binary, but other files of {corpus} are not. Name only token files, or only text.")
    if corpus.conversations is not False and (chats := as_conversations(corpus, bool(corpus.conversations))):
        return chats
    if corpus.conversations:
        raise ZooError(f"{corpus} does not start with a conversation. A row needs {FORMS}.")
    return as_token_rows(corpus) or corpus


def _from_item(item: Any, defaults: Corpus) -> Corpus:
    if not isinstance(item, dict) or not item.get("path"):
        raise ZooError(f"data.path lists {item!r:.60}. Write each corpus as {{path: web.txt, weight: 3}}.")
    values: dict[str, Any] = {"name": _name_of(str(item["path"]))}
    for key, value in item.items():
        if key not in _TYPES:
            raise ZooError(f"A corpus of data.path has no setting {key}. {suggest(str(key), _TYPES)}")
        if not isinstance(value, _TYPES[key] | None) or (key == "weight" and not 0 < (value or 0) < math.inf):
            raise ZooError(f"The {key} of {item['path']} in data.path cannot be {value!r:.40}.")
        if value is not None:
            values[key] = str(value) if isinstance(value, Path) else value
    corpus = replace(defaults, **values)
    require_share(val_share=corpus.val_share)
    return corpus


def _name_of(path: str) -> str:
    """The file's name up to its first dot or wildcard, or else the nearest folder's."""
    starts = (re.match(r"[\w -]*", part) for part in reversed(Path(path).parts))
    return next(filter(None, (re.sub(" ", "_", start[0]).strip("_-") for start in starts if start)), "corpus")
