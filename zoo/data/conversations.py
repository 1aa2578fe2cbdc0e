"""Rows of conversations in their common forms. A field that changes a row's meaning is obeyed or refused."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from zoo.data.corpus import Corpus
from zoo.data.documents import (
    MAX_DEPTH,
    PREFERENCE_FIELDS,
    is_blank,
    is_too_deep,
    refuse_preferences,
    rejected_field,
    rows,
)
from zoo.data.messages import Message, as_message, is_trained, parsed
from zoo.data.sources import DEFAULT_FIELD, Row, Source, identify
from zoo.errors import ZooError

MAX_MESSAGES, MAX_CHARACTERS = 500, 2_000_000  # in one conversation
TEXT = {"role": "text"}  # marks a message that stands alone, with no chat template
FORMS = "messages, prompt and completion, ShareGPT's conversations, or Alpaca's instruction and output"

# A row's form is known by one of these fields: a list of turns, or else the answer.
LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = {"completion": "prompt", "output": "instruction", "response": "instruction"}
_LABELS = ("label", "kto_tag")
_REFUSED = dict.fromkeys(("image", "images", "video", "videos", "audio", "audios"), "The model reads only text.")
_REFUSED |= {"corrected": "It corrects the answer, so put it in the answer's place."}
FIELDS = (*LISTS, *_QUESTIONS, *_QUESTIONS.values(), *_LABELS, *_REFUSED, *PREFERENCE_FIELDS, DEFAULT_FIELD)
FIELDS += ("input", "context", "history", "system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[Any] | None
    switches: dict[str, Any]  # the row's own, for the chat template
    unused: set[str]  # the row's other columns
    rejected: list[Message] | None = None  # in a preference pair, the same conversation with the worse answer


def as_conversations(corpus: Corpus, is_wanted: bool = False) -> Corpus | None:
    """The corpus as conversations or pairs, under the field that marks them. None if its first row is neither.

    A row that has both is text, unless conversations are wanted.
    """
    row = _first_row(corpus)
    if corpus.field is not None:
        field = corpus.field if is_wanted or _holds_turns(row.values.get(corpus.field), corpus) else None
    elif is_wanted or DEFAULT_FIELD not in row.values:
        if field := rejected_field(row):
            return replace(corpus, field=field, kind="pairs")
        field = _form(row.values)
    else:
        field = None
    return None if field is None else replace(corpus, field=field, kind="conversations")


def read(sources: Iterable[Source], field: str) -> Iterator[Conversation]:
    for source in sources:
        if source.format == "text":
            raise ZooError(
                f"{source.name} is plain text among conversations. To train on both, list them as a mixture."
            )
        for row in rows(source, field, FIELDS):
            if field != "chosen":
                refuse_preferences(row)
            try:
                conversation = as_conversation(row, field, source.format in ("CSV", "TSV"))
            except ZooError as error:
                raise ZooError(f"{row.place}: {error}") from None
            yield conversation


def _first_row(corpus: Corpus) -> Row:
    """Tries each known field, since a table or a file with an unusual name reads as rows only by a field it has."""
    hinted = (one for one in corpus.sources if one.format != "text" or {".csv", ".tsv"} & set(one.name.suffixes))
    first = next((one for one in hinted if not one.name.name.startswith("dataset_")), corpus.sources[0])
    if first.format == "text" and first.name.suffix.lower() == ".txt":
        return Row("", {})
    for field in [corpus.field] if corpus.field else [DEFAULT_FIELD, *LISTS, *_QUESTIONS, *PREFERENCE_FIELDS]:
        with suppress(ZooError):  # reading it as text will name the fault
            if (source := identify(first.name, field, corpus.encoding)).format != "text":
                return next(rows(source, field, FIELDS), Row("", {}))
    return Row("", {})


def _holds_turns(value: Any, corpus: Corpus) -> bool:
    if isinstance(value, str) and any(source.format in ("CSV", "TSV") for source in corpus.sources):
        return bool(_LOOKS_LIKE_MESSAGES.match(value))
    return isinstance(value, list) and any(isinstance(turn, dict) for turn in value)


def _form(values: dict[str, Any]) -> str | None:
    """In a table of several forms, the cells of the others are empty."""
    given = {field for field, value in values.items() if value is not None}
    forms = [field for field in (*LISTS, *_QUESTIONS) if given >= {field, _QUESTIONS.get(field, field)}]
    return min(forms, key=lambda field: is_blank(values[field]), default=None)


def as_conversation(row: Row, field: str, is_table: bool) -> Conversation:
    """Each column is taken out of `values` as it is used."""
    if is_too_deep(row.values):
        raise ZooError(f"the row nests too deeply. The limit is {MAX_DEPTH} levels.")
    values = {name: value for name, value in row.values.items() if value is not None}
    for name in _REFUSED.keys() & values.keys():
        if not is_blank(values[name]):
            raise ZooError(f"the row has {name!r}. {_REFUSED[name]}")
    if is_blank(values.get(field)) or field in _QUESTIONS:  # the rows of one file may differ in their form
        field = _form(values) or ""
    messages = _messages(values, field, is_table)
    if messages[0]["role"] != "system" and (system := _take(values, "system", "system_prompt")):
        messages.insert(0, as_message({"role": "system", "content": system}, 0))
    if _is_labelled_bad(values):
        messages = [message | {"weight": 0} for message in messages]
    tools = _tools(values, is_bare=field == "conversations" or is_blank(values.get("tools")))
    if not isinstance(switches := parsed(_take(values, "chat_template_kwargs")) or {}, dict):
        raise ZooError(f"'chat_template_kwargs' is {switches!r:.40}, not an object.")

    text = json.dumps([messages, tools, switches], ensure_ascii=False, default=str)
    if len(text) > MAX_CHARACTERS:
        raise ZooError(f"the conversation passes the limit of {MAX_CHARACTERS:,} characters. Split it, or remove it.")
    if re.search("[\ud800-\udfff]", text):
        raise ZooError("the row holds half a surrogate pair. Remove it.")
    for number, message in enumerate(messages, start=1):
        if is_trained(message) and not (message["content"].strip() or message.get("tool_calls")):
            raise ZooError(f"message {number} is an empty answer. Remove the row, or finish it.")
    return Conversation(row.place, messages, tools, switches, {name for name in values if not is_blank(values[name])})


def _take(values: dict[str, Any], *names: str) -> Any:
    """The first of the columns that holds anything."""
    return next((values.pop(name) for name in names if not is_blank(values.get(name))), None)


def _messages(values: dict[str, Any], field: str, is_table: bool) -> list[Message]:
    n_context = 0
    if not field:
        raise ZooError(f"the row is no conversation. It needs {FORMS}.")
    if field == "completion":
        prompt, completion = (maybe_turns(values.pop(name), is_table) for name in ("prompt", "completion"))
        turns = _turns(_with_context(prompt, values), "user")
        n_context, turns = len(turns), turns + _turns(completion, "assistant")
    elif field in _QUESTIONS:
        turns = _alpaca_turns(values, field)
    elif not isinstance(turns := parsed(maybe_turns(values.pop(field), True)), list):
        raise ZooError(f"{field!r} is {turns!r:.40}, not a list of messages.")
    if len(turns) > MAX_MESSAGES:
        raise ZooError(f"the conversation has {len(turns):,} messages, and the limit is {MAX_MESSAGES}. Split it.")
    messages = [as_message(turn, number) for number, turn in enumerate(turns, start=1)]
    if not any(message["role"] == "assistant" for message in messages[n_context:]):
        raise ZooError("no answer is the assistant's, so there is nothing to learn.")
    if field == "chosen" and messages[0]["role"] == "assistant":
        raise ZooError("'chosen' lacks its question. Rename it to completion, and remove 'rejected'.")
    return [one | {"weight": 0} if at < n_context and is_trained(one) else one for at, one in enumerate(messages)]


def maybe_turns(value: Any, is_json_text: bool) -> Any:
    """A table's cell holds a list of messages as JSON, or else plain text."""
    if is_json_text and isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        value = parsed(value)
        if not isinstance(value, list):
            raise ZooError(f"{value!r:.40} looks like messages, but is not JSON. Write the cell with json.dumps.")
    return value


def _turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _with_context(question: Any, values: dict[str, Any]) -> Any:
    """The question, followed by the row's `context` unless it quotes that already."""
    if not isinstance(question, str) or (context := _take(values, "context")) is None:
        return question
    passages = context if isinstance(context, list) else [context]
    if not all(isinstance(passage, str) for passage in passages):
        raise ZooError(f"'context' is {context!r:.40}, not text.")
    return "\n\n".join(filter(None, [question, *(passage for passage in passages if passage not in question)]))


def _alpaca_turns(values: dict[str, Any], field: str) -> list[Any]:
    parts = [values.pop("instruction"), values.pop("input", "")]
    if not all(isinstance(part, str) for part in parts):
        raise ZooError("'instruction' and 'input' must be text.")
    history = parsed(_take(values, "history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ZooError("'history' must be a list of [question, answer] pairs.")
    pairs = [*history, [_with_context("\n\n".join(filter(None, parts)), values), values.pop(field)]]
    return [turn for question, answer in pairs for turn in (*_turns(question, "user"), *_turns(answer, "assistant"))]


def _is_labelled_bad(values: dict[str, Any]) -> bool:
    """Any other label, such as a topic, is only a column that is not used."""
    verdicts = {"true": False, "1": False, "1.0": False, "false": True, "0": True, "0.0": True}
    words = {name: str(values.get(name)).strip().lower() for name in _LABELS}
    used = [name for name in _LABELS if words[name] in verdicts]
    for name in used:
        del values[name]
    return any(verdicts[words[name]] for name in used)


def _tools(values: dict[str, Any], is_bare: bool) -> list[Any] | None:
    """ShareGPT's tools and OpenAI's older `functions` are bare functions, without the wrapper that templates read."""
    tools = parsed(_take(values, "tools", "functions")) or []
    if not (isinstance(tools, list) and all(isinstance(parsed(tool), dict) for tool in tools)):
        raise ZooError(f"'tools' is {tools!r:.40}, not a list of objects.")
    tools = [parsed(tool) for tool in tools]
    return [{"type": "function", "function": one} if is_bare and "name" in one else one for one in tools] or None
