"""A model's chat template: the text that asks for an answer, and the text of that answer.

A template does not declare how it treats reasoning, tool calls or the end of a turn. We find that out by rendering
short conversations whose messages are placeholders.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from zoo.data.messages import REASONING, REASONING_KEYS, Message
from zoo.data.template_sandbox import TemplateRefusal, TemplateSandbox
from zoo.data.tokenizers import Tokenizer
from zoo.data.tokenizers.settings import GENERATION_CONFIG
from zoo.errors import ZooError, suggest
from zoo.files import local_path

# For a model that has none. START and END stand for its markers.
_DEFAULT = """\
START{% for message in messages %}{{ message.role | capitalize }}:
{{ message.content }}END{% endfor %}{% if add_generation_prompt %}Assistant:
{% endif %}"""
_NO_SWITCHES = {"messages", "tools", "add_generation_prompt", "strftime_now"}

THINK, END_THINK = "<think>", "</think>"
# Placeholders, which no template trims, splits or escapes.
STAND_IN, _THOUGHT, _PREVIOUS = "zoo0stand0in", "zoo0thought", "zoo0previous"
_QUESTION, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": STAND_IN}
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|.", re.DOTALL)
EMPTY_THINK_BLOCK = re.compile(rf"\A\s*({THINK})?\s*{END_THINK}\s*")


class _CallForm(NamedTuple):
    content: str | None  # of a message that only calls tools
    arguments_are_text: bool


class ChatTemplate:
    """Renders what transformers' `apply_chat_template` does, except that a marker in a message stays text."""

    def __init__(self, tokenizer: Tokenizer, switches: dict[str, Any] | None = None) -> None:
        self.tokenizer, settings = tokenizer, tokenizer.settings
        self.sources = settings.templates or {"default": _default_template(tokenizer)}
        if "default" not in self.sources:
            raise ZooError(f"The model has the chat templates {list(self.sources)}, but none is named default.")
        in_use = self.sources.keys() & {"default", "tool_use"}
        self._programs = {name: TemplateSandbox(self.sources[name]) for name in in_use}
        day = date.fromisoformat(settings.date) if settings.date else date.today()
        self._variables = settings.named_tokens | {"strftime_now": day.strftime, "documents": None}
        self._variables |= self.quote(switches or {})

    def prompt(self, messages: list[Message], special_tokens: bool = False) -> list[int]:
        """The ids that ask for the assistant's next turn. With `special_tokens`, a message's markers are tokens."""
        text = self.render(self.prepare(messages, special_tokens), ask=True)
        return self.tokenizer.encode(text, special_tokens=True)

    def render(self, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant's next turn begins."""
        if any(map(_is_only_calls, messages)) and self._call_form.content is None:
            messages = [one | {"content": None} if _is_only_calls(one) else one for one in messages]
        return self._run(messages, tools, ask)

    @property
    def n_steps(self) -> int:
        """The work of all renderings so far."""
        return sum(program.n_steps for program in self._programs.values())

    def _run(self, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
        program = self._programs["tool_use" if tools and "tool_use" in self._programs else "default"]
        return program.render(self._variables | {"messages": messages, "tools": tools, "add_generation_prompt": ask})

    def render_unfinished(self, messages: list[Message]) -> str:
        """The text up to the end of the last message, for the model to go on with it."""
        before, found, after = self.render(_with_suffix(messages, f"{STAND_IN} ")).rpartition(STAND_IN)
        if not found:
            raise ZooError("The chat template leaves the assistant's message out.")
        return before if after.startswith(" ") else before.rstrip()  # the template trims its messages

    def prompt_and_answer(self, messages: list[Message], tools: Any = None) -> tuple[str, str]:
        """The prompt for the last message, and all that the template writes after that prompt."""
        *history, message = messages
        prompt, whole = self.render(history, tools, ask=True), self.render(messages, tools)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The template writes the history differently now, or asks with more than an answer's header. So compare only
        # what follows the previous message, and take an answer that cannot be confused with the header.
        history = _with_suffix(history, _PREVIOUS)
        asked, stood_in, written = (
            self.render([*history, *last], tools, ask=not last).rpartition(_PREVIOUS)[2]
            for last in ([], [_ANSWER], [message])
        )
        header = commonprefix([_TAG_OR_CHARACTER.findall(text) for text in (asked, stood_in, written)])  # noqa: RUF071
        answer = written.removeprefix("".join(header))
        return prompt, EMPTY_THINK_BLOCK.sub("", answer) if prompt.rstrip().endswith(END_THINK) else answer

    def prepare(self, messages: list[Message], special_tokens: bool = False) -> list[Message]:
        """The messages in the form that this template reads."""
        prepared = []
        for message in messages:
            is_answer = message["role"] == "assistant"
            if is_answer:
                message = self._place_reasoning(message)
            if "tool_calls" in message:
                message = message | {"tool_calls": [self._convert_arguments(call) for call in message["tool_calls"]]}
            if message["role"] == "developer" and "developer" not in self.sources["default"]:
                message = message | {"role": "system"}
            prepared.append(message if special_tokens else self.quote(message, is_answer))
        return prepared

    def quote(self, value: Any, is_answer: bool = False) -> Any:
        """Hide the markers in a value's strings, so that they are encoded as text."""
        if isinstance(value, dict):
            return {self.quote(key, is_answer): self.quote(item, is_answer) for key, item in value.items()}
        if isinstance(value, list):
            return [self.quote(item, is_answer) for item in value]
        if isinstance(value, str):
            return self.tokenizer.markers.quote(value, self.answer_tokens if is_answer else ())
        return value

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """An answer's reasoning, from its field or from a think block ahead of the content; and the content."""
        block, is_closed, content = message["content"].lstrip().partition(END_THINK)
        lacks_opener = is_closed and THINK not in block and self._opens_think_block
        if not (block.startswith(THINK) or lacks_opener):
            return message.get(REASONING, ""), message["content"]
        parts = [message.get(REASONING, ""), block.removeprefix(THINK).strip()]
        return "\n\n".join(dict.fromkeys(filter(None, parts))), content.lstrip()

    @cached_property
    def knows_think_blocks(self) -> bool:
        return END_THINK in self.added_tokens or any(tag in self.sources["default"] for tag in (THINK, END_THINK))

    @cached_property
    def channels(self) -> dict[str, str]:
        """Maps a template's own markers around reasoning, such as gpt-oss's, to the tags of a think block."""
        opener, closer = self._reasoning_frame
        if END_THINK in closer or not closer.strip():
            return {}
        plain = self._try_answer(_ANSWER)[1].partition(STAND_IN)[0]
        frames = {plain: "", opener: f"{THINK}\n", closer: f"\n{END_THINK}\n\n"}
        return {text: shown for frame, shown in frames.items() for text in (frame, frame.lstrip()) if text.strip()}

    def forbids_reasoning(self, prompt: str) -> bool:
        """Whether a prompt has already closed the reasoning, as it does when thinking is switched off."""
        return prompt.rstrip().endswith((END_THINK, self._reasoning_frame[1].strip() or END_THINK))

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The model's end tokens, and the one that the template puts after a final answer, or else an earlier one."""
        closer = self._reasoning_frame[1]  # generation must go on after this
        for turns in ([_ANSWER], [_ANSWER, _QUESTION]):
            after = self._try([_QUESTION, *turns]).partition(STAND_IN)[2].lstrip()
            after = after.removeprefix(next((text for text in self.added_tokens if closer.startswith(text)), ""))
            tokens = self.added_tokens.items()
            if ends := [token for text, token in tokens if after.startswith(text) and text not in closer]:
                break
        return tuple(dict.fromkeys([*self.tokenizer.end_tokens, *ends]))

    @cached_property
    def answer_tokens(self) -> set[str]:
        """The markers that mean their token in an answer: all but those that frame a turn, or have a fixed role."""
        system = {"role": "system", "content": "a"}
        turns = [_QUESTION, _ANSWER, _QUESTION, _reasoned(_THOUGHT, STAND_IN)]
        frames = self._try([system, *turns]) or self._try(turns)
        named, markers = self.tokenizer.settings.named_tokens.values(), self.tokenizer.markers.ids
        taken = {*self.end_tokens, *self.tokenizer.start, *(markers.get(text) for text in named)}
        free = {text for text, token in markers.items() if token not in taken and text not in frames}
        return free | {THINK, END_THINK}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The id of each added token, special or not: some models do not mark their turn markers as special."""
        added = self.tokenizer.as_library().get_added_tokens_decoder().items()
        return {one.content: token for token, one in added if one.content.strip()}

    @cached_property
    def switches(self) -> set[str]:
        """The variables that the template reads, and that only a user can set."""
        variables = set().union(*(program.variables for program in self._programs.values()))
        return {name for name in variables - _NO_SWITCHES if not name.endswith("_token")}

    def _place_reasoning(self, message: Message) -> Message:
        """Move an answer's reasoning to where this template looks for it: a field, or a think block."""
        reasoning, content = self.split_reasoning(message)
        rest = {key: value for key, value in message.items() if key != REASONING}
        if not self._keeps_think_blocks:
            return rest | (_reasoned(reasoning, content) if reasoning else {"content": content})
        if self.knows_think_blocks and (REASONING in message or self._opens_think_block):
            return rest | {"content": f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}" if reasoning else content}
        return message

    @cached_property
    def _keeps_think_blocks(self) -> bool:
        """Whether the template treats reasoning as any other content."""
        has_field = _THOUGHT in self._try([_QUESTION, _reasoned(_THOUGHT, STAND_IN)])
        inline = _ANSWER | {"content": f"{THINK}{_THOUGHT}{END_THINK}{STAND_IN}"}
        return not has_field and _THOUGHT in self._try([_QUESTION, inline])

    @cached_property
    def _reasoning_frame(self) -> tuple[str, str]:
        """What an answer holds ahead of its reasoning, and between that and its content."""
        opener, has_reasoning, rest = self._try_answer(_reasoned(_THOUGHT, STAND_IN))[1].partition(_THOUGHT)
        closer, has_content, _ = rest.partition(STAND_IN)
        return (opener, closer) if has_reasoning and has_content else ("", "")

    @cached_property
    def _opens_think_block(self) -> bool:
        return self._try_answer(_ANSWER)[0].rstrip().endswith(THINK)

    def _convert_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        """Rows hold a call's arguments as an object or as JSON text, and a template takes only one of the two."""
        if isinstance(call.get("function"), dict):
            return call | {"function": self._convert_arguments(call["function"])}
        arguments = call.get("arguments")
        if isinstance(arguments, dict) and self._call_form.arguments_are_text:
            return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        if isinstance(arguments, str) and not self._call_form.arguments_are_text:
            return call | {"arguments": json.loads(arguments or "{}")}
        return call

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template writes a call's arguments, and not as Python prints them."""
        arguments = {"a": STAND_IN}
        forms = [_CallForm(content, is_text) for content in ("", None) for is_text in (False, True)]
        for form in forms:
            function = {"name": "f", "arguments": json.dumps(arguments) if form.arguments_are_text else arguments}
            calls = [{"id": "a" * 9, "type": "function", "function": function}]
            text = self._try([_QUESTION, {"role": "assistant", "content": form.content, "tool_calls": calls}])
            if STAND_IN in text and repr(arguments) not in text:
                return form
        return forms[0]

    def _try(self, messages: list[Message]) -> str:
        with suppress(TemplateRefusal):
            return self._run(messages)
        return ""

    def _try_answer(self, message: Message) -> tuple[str, str]:
        with suppress(TemplateRefusal):
            return self.prompt_and_answer([_QUESTION, message])
        return "", ""


def for_conversations(tokenizer: Tokenizer, day: str | None = None) -> Tokenizer:
    """The tokenizer with all that a model trained on conversations must keep: a template, its date and its ends."""
    settings = tokenizer.settings
    if not settings.templates:
        settings = settings.with_templates({"default": _default_template(tokenizer)})
    if any("strftime_now" in str(source) for source in settings.templates.values()):
        settings = replace(settings, date=day or settings.date or date.today().isoformat())
    ends = ChatTemplate(tokenizer.with_settings(settings)).end_tokens
    if ends != tokenizer.end_tokens:
        settings = settings.with_files({GENERATION_CONFIG: settings.generation | {"eos_token_id": list(ends)}})
    return tokenizer.with_settings(settings)


def with_template(tokenizer: Tokenizer, file: str | None) -> Tokenizer:
    """The tokenizer with the chat template in a Jinja file, in place of its own."""
    if file is None:
        return tokenizer
    try:
        source = local_path(file).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ZooError(f"data.chat_template takes a Jinja file in UTF-8: {error}") from None
    if "messages" not in TemplateSandbox(source).variables:
        raise ZooError(f"{file} is not a chat template: it does not read `messages`.")
    return tokenizer.with_settings(tokenizer.settings.with_templates({"default": source}))


def with_switches(tokenizer: Tokenizer, switches: dict[str, Any] | None) -> Tokenizer:
    """Write switches into the chat template as its defaults, so that they hold wherever the template goes."""
    if not switches:
        return tokenizer
    template = ChatTemplate(tokenizer)
    sources = template.sources
    for name, value in sorted(json.loads(json.dumps(switches, default=str)).items()):
        if name not in template.switches:
            raise ZooError(f"The chat template has no switch {name}. {suggest(name, sorted(template.switches))}")
        start = f"{{% if {name} is not defined %}}{{% set {name} = "
        line, earlier = f"{start}{value!r} %}}{{% endif %}}\n", re.compile(f"^{re.escape(start)}.*\n", re.MULTILINE)
        sources = {key: line + earlier.sub("", source) for key, source in sources.items()}
    return tokenizer.with_settings(tokenizer.settings.with_templates(sources))


def _default_template(tokenizer: Tokenizer) -> str:
    spell = tokenizer.as_library().id_to_token
    start, end = ("".join(spell(one) or "" for one in ids) for ids in (tokenizer.start, [tokenizer.end_of_text]))
    return start + _DEFAULT.removeprefix("START").replace("END", end)


def _reasoned(reasoning: str, content: str) -> Message:
    return {"role": "assistant", "content": content} | dict.fromkeys(REASONING_KEYS, reasoning)


def _is_only_calls(message: Message) -> bool:
    return "tool_calls" in message and not message["content"]


def _with_suffix(messages: list[Message], suffix: str) -> list[Message]:
    return [*messages[:-1], *(last | {"content": last["content"] + suffix} for last in messages[-1:])]
