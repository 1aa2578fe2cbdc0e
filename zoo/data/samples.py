"""Conversations as training samples. Each answer follows the same tokens as in chat, and ends with a stop token."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from zoo.data.chat_template import EMPTY_THINK_BLOCK, END_THINK, STAND_IN, THINK, ChatTemplate
from zoo.data.conversations import TEXT, Conversation
from zoo.data.messages import REASONING, Message, for_template, is_trained
from zoo.data.template_sandbox import MAX_STEPS
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError, require_choice

RULES = 1  # the version of how rows become samples. Raise it with any change, so that no stale store is used.
MAX_SAMPLE_CHARACTERS = 8_000_000  # in all samples of one conversation
DROPPABLE = ("reasoning", "tools")
_USE_TOOLS = "To train on tool calls, pass --data.chat_template a template that has them, as examples/tools.jinja does."


class Sample(NamedTuple):
    ids: list[int]
    is_answer: list[bool]  # for each id, whether it is the assistant's to write
    answer_bytes: int


class _Answer(NamedTuple):
    prompt: str
    text: str
    end: str  # the spelling of the token at which generation stops


class ConversationEncoder:
    """Turns conversations into samples. `drop` names what to leave out of them: reasoning, tools or both."""

    def __init__(self, tokenizer: Tokenizer, drop: Sequence[str] = ()) -> None:
        for name in drop:
            require_choice("data.drop", name, DROPPABLE)
        self.tokenizer, self.drop = tokenizer, sorted(set(drop))
        template = ChatTemplate(tokenizer)
        self._templates = {"{}": template}  # by a row's own switches
        ends = [text for text, token in template.added_tokens.items() if token in template.end_tokens]
        self._end = re.compile("|".join(map(re.escape, sorted(ends, key=len, reverse=True))))

    def identity(self) -> list[Any]:
        """All that decides the samples, apart from the rows and the tokenizer's own identity."""
        settings = self.tokenizer.settings
        return [RULES, settings.templates, settings.date, settings.named_tokens, self.tokenizer.end_tokens, self.drop]

    def samples(self, conversation: Conversation) -> list[Sample]:
        """One sample, or several if the template rewrites earlier turns, or none if no answer is to be trained.

        A preference pair gives two: the chosen answer and the rejected one.
        """
        try:
            samples = self._samples(conversation)
            if conversation.rejected is None:
                return samples
            others = self._samples(conversation._replace(messages=conversation.rejected))
            if not len(samples) == len(others) <= 1:
                raise ZooError(
                    "Each side of a pair must be one sample, but the chat template rewrites its turns, "
                    "or only one side is to be trained. End each side with its first answer."
                )
            return samples + others
        except ZooError as error:
            raise ZooError(f"{conversation.place}: {error}") from None

    def _samples(self, conversation: Conversation) -> list[Sample]:
        first, tokenizer = conversation.messages[0], self.tokenizer
        if first["role"] != TEXT["role"]:
            return self._join(self._answers(conversation))
        ids = [*tokenizer.start, *tokenizer.encode(first["content"]), tokenizer.end_of_text]
        return [Sample(ids, [True] * len(ids), len(first["content"].encode()))]

    def _answers(self, conversation: Conversation) -> Iterator[_Answer]:
        turns = [turn for turn, message in enumerate(conversation.messages) if is_trained(message)]
        if not turns:
            return
        key = json.dumps(conversation.switches, sort_keys=True, default=str)
        if key not in self._templates:  # keep two, since every row may bring other documents
            self._templates = {"{}": self._templates["{}"], key: ChatTemplate(self.tokenizer, conversation.switches)}
        template = self._templates[key]
        messages = template.prepare([self._kept(one, template) for one in conversation.messages[: turns[-1] + 1]])
        tools = None if "tools" in self.drop else template.quote(conversation.tools)
        _require_whole_prompt(template, messages[:-1], tools)
        last_step = template.n_steps + MAX_STEPS
        for turn in turns:
            if template.n_steps > last_step:
                raise ZooError(f"The chat template needs over {MAX_STEPS:,} steps for so many turns. Split the row.")
            if turn or len(turns) == 1:  # chat never asks for a greeting ahead of the first message
                yield self._answer(template, messages, turn, tools)

    def _kept(self, message: Message, template: ChatTemplate) -> Message:
        message = for_template(message)
        if "reasoning" in self.drop and message["role"] == "assistant":
            message["content"] = template.split_reasoning(message)[1]
            message.pop(REASONING, None)
        return message

    def _answer(self, template: ChatTemplate, messages: list[Message], turn: int, tools: Any) -> _Answer:
        history, message = messages[:turn], messages[turn]
        reasoning, content = (part.strip() for part in template.split_reasoning(message))
        prompt, whole = template.prompt_and_answer([*history, message], tools)
        if end := self._end.search(whole):
            text, end_text = whole[: end.start()], end[0]
        else:
            text, end_text = whole.rstrip(), self._end_from_next_turn(template, messages[: turn + 2], tools)
        if template.knows_think_blocks:
            text = _with_think_block(prompt, text, reasoning, content)

        if reasoning and (reasoning not in _ahead_of(content, text) or template.forbids_reasoning(prompt)):
            raise ZooError(
                f"The chat template has no place for the reasoning of message {turn + 1}. If it has a switch for that, "
                "set it in data.chat_template_kwargs. To train without reasoning, set --data.drop reasoning."
            )
        if calls := message.get("tool_calls"):
            fewer = message | {"tool_calls": calls[:-1] or [_renamed(calls[0])]}
            other = template.prompt_and_answer([*history, fewer], tools)[1]
            if self._end.split(other)[0] == self._end.split(whole)[0]:
                several = "several " if len(calls) > 1 else ""
                raise ZooError(
                    f"The chat template has no place for {several}tool calls, as in message {turn + 1}.\n{_USE_TOOLS}"
                )
        if content not in text:
            what = "the text beside the tool calls" if calls else "the assistant's message"
            raise ZooError(f"The chat template leaves {what} out, or a part of it, in message {turn + 1}.")
        if not (content or calls):
            raise ZooError(f"Message {turn + 1} has no answer after its reasoning. Remove the row, or finish it.")
        return _Answer(prompt, text, end_text)

    def _end_from_next_turn(self, template: ChatTemplate, messages: list[Message], tools: Any) -> str:
        """Some templates end an answer only with the marker of the turn that follows, and some with no token."""
        if messages[-1]["role"] == "assistant":
            role = "tool" if messages[-1].get("tool_calls") else "user"
        else:
            *messages, following = messages
            role = following["role"]
        before = template.render([*messages, {"role": role, "content": STAND_IN}], tools).partition(STAND_IN)[0]
        headers = self._end.findall(before[before.rfind(messages[-1]["content"].strip()) :] or before)
        return headers[-1] if headers else self.tokenizer.as_library().id_to_token(self.tokenizer.end_of_text) or ""

    def _join(self, answers: Iterator[_Answer]) -> list[Sample]:
        """An answer joins the sample before it if its prompt begins with that sample's very tokens."""
        samples: list[Sample] = []
        text = end = ""  # of the latest sample
        n_characters = 0
        for answer in answers:
            if text and answer.prompt.startswith(text):
                # A tokenizer starts afresh at an added token, so only the text from that one on is encoded.
                sample, prompt, n_known = samples.pop(), end + answer.prompt[len(text) :], 1
            else:
                sample, prompt, n_known = Sample([], [], 0), answer.prompt, 0
            if (n_characters := n_characters + len(prompt) + len(answer.text)) > MAX_SAMPLE_CHARACTERS:
                raise ZooError(
                    "The chat template rewrites earlier turns, so each answer is a sample of its own. Together they "
                    f"pass the limit of {MAX_SAMPLE_CHARACTERS:,} characters. Split the conversation."
                )
            asked, written, is_usual_split = self._encode(prompt, answer.text + answer.end)
            if not asked:
                raise ZooError("The chat template puts nothing ahead of the first answer. Add a user's message.")
            sample.ids.extend(asked[n_known:] + written)
            sample.is_answer.extend([False] * (len(asked) - n_known) + [True] * len(written))
            n_bytes = len(self.tokenizer.markers.remove(answer.text).strip().encode())
            samples.append(sample._replace(answer_bytes=sample.answer_bytes + n_bytes))
            text, end = answer.prompt + answer.text + answer.end if is_usual_split else "", answer.end
        return samples

    def _encode(self, prompt: str, answer: str) -> tuple[list[int], list[int], bool]:
        """The ids of each, and whether those are also the ids of the two together.

        They are not if one token would span both. The answer is then encoded behind another text, since a tokenizer
        may put a space at the start of a text.
        """
        asked = self.tokenizer.encode(prompt, special_tokens=True)
        for before in (prompt, "\n", "0", ""):
            ahead = asked if before is prompt else self.tokenizer.encode(before)
            both = self.tokenizer.encode(before + answer, special_tokens=True)
            if both[: len(ahead)] == ahead:
                break
        return asked, both[len(ahead) :], before is prompt


def _require_whole_prompt(template: ChatTemplate, history: list[Message], tools: Any) -> None:
    """Many templates silently leave out the tools, or the messages of some role."""
    marks = {turn: f"{STAND_IN}{turn}x" for turn, message in enumerate(history) if message["role"] != "assistant"}
    marked = [message | {"content": message["content"] + marks.get(turn, "")} for turn, message in enumerate(history)]
    text = template.render(marked, tools, ask=True)
    for turn, mark in marks.items():
        if mark not in text:
            raise ZooError(f"The chat template has no place for message {turn + 1}, of the {history[turn]['role']}.")
    if tools and text == template.render(marked, None, ask=True):
        raise ZooError(
            "The chat template has no place for the row's tools. If no row calls one, set --data.drop tools.\n"
            + _USE_TOOLS
        )


def _with_think_block(prompt: str, answer: str, reasoning: str, content: str) -> str:
    """Put back reasoning that the template cut, and close a think block that the prompt opened."""
    ahead = _ahead_of(content, answer)
    is_open = prompt.rstrip().endswith(THINK)
    if reasoning in ahead and (END_THINK in ahead or not is_open):
        return answer.lstrip().removeprefix(THINK) if is_open and THINK in ahead else answer
    return ("" if is_open else f"{THINK}\n") + f"{reasoning}\n{END_THINK}\n\n{EMPTY_THINK_BLOCK.sub('', answer)}"


def _ahead_of(content: str, answer: str) -> str:
    return answer.rpartition(content)[0] if content else answer


def _renamed(call: dict[str, Any]) -> dict[str, Any]:
    return call | ({"function": _renamed(call["function"])} if "function" in call else {"name": STAND_IN})
