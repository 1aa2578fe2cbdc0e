"""A conversation with a model."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from zoo.components.roles import Decoder
from zoo.data.chat_template import ChatTemplate, with_switches
from zoo.data.messages import Message
from zoo.data.tokenizers import Tokenizer
from zoo.inference.compiled import CompiledDecoder
from zoo.inference.generation import PromptCache, new_tokens
from zoo.inference.sampling import Sampler
from zoo.inference.text import as_text, replaced


class Chat:
    """Keeps the messages so far and the model's cache of them. The options are those of `completions`.

    Example:
        chat = Chat(*zoo.load("runs/mine"), system="Be brief.")
        print("".join(chat.answer("What is a token?")))

    Args:
        chat_template_kwargs: The template's switches, such as {"enable_thinking": False}.
        notify: Called with a sentence for the user when the conversation no longer fits the context.
    """

    def __init__(
        self,
        net: Decoder,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        special_tokens: bool = False,
        stride: int = 1,
        compile: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        notify: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.net, self.tokenizer = net, tokenizer
        self.template = ChatTemplate(with_switches(tokenizer, chat_template_kwargs))
        self.max_new_tokens, self.stop, self.special_tokens, self.notify = max_new_tokens, stop, special_tokens, notify
        self.system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []  # questions and answers in turn
        self._sampler, self._cache = Sampler(temperature, top_k, top_p, seed), PromptCache(net)
        self._stride, self._compiled = stride, CompiledDecoder(net) if compile else None

    def answer(self, text: str) -> Generator[str, None, None]:
        """Yield the answer as it is written. One that is broken off is remembered as far as it got.

        Reasoning comes in a think block, also from a model that writes it in a channel.
        """
        question = {"role": "user", "content": text}
        prompt, answer = self._prompt(question), ""
        written: list[int] = []
        try:
            pieces = as_text(self.tokenizer, prompt, self._tokens(prompt, written), self.stop)
            for piece in replaced(pieces, self.template.channels):
                piece = piece if answer else piece.lstrip()  # a space ahead of the answer is the template's
                answer += piece
                yield piece
        finally:
            self.turns += [question, {"role": "assistant", "content": self._without_markers(answer, written)}]

    def _without_markers(self, answer: str, written: list[int]) -> str:
        """Remove the special tokens that a message cannot hold: the next prompt would encode them as plain text."""
        for marker, token in self.tokenizer.markers.ids.items():
            if token in written and marker not in self.template.answer_tokens and not self.special_tokens:
                answer = answer.replace(marker, "")
        return answer

    def _prompt(self, question: Message) -> list[int]:
        """Drop the oldest exchanges until there is room for an answer. The system prompt stays."""
        context = self.net.context_length
        room = context - min(self.max_new_tokens, context // 4)
        for n_dropped in range(0, len(self.turns) + 1, 2):
            prompt = self.template.prompt([*self.system, *self.turns[n_dropped:], question], self.special_tokens)
            if len(prompt) <= room:
                break
        if n_dropped:
            del self.turns[:n_dropped]
            self.notify(f"The oldest {n_dropped} turns fell out of the context of {context:,} tokens.")
        return prompt

    def _tokens(self, prompt: list[int], written: list[int]) -> Iterator[int]:
        context, ends = self.net.context_length, self.template.end_tokens
        notice = f"The conversation outgrew the context of {context:,} tokens, so the model reads only its end."
        if len(prompt) > context:
            self.notify(notice)
        pairs = new_tokens(
            self.net,
            [prompt],
            self.max_new_tokens,
            [self._sampler],
            ends,
            self._cache,
            stride=self._stride,
            compiled=self._compiled,
        )
        for length, (_, token) in enumerate(pairs, start=len(prompt)):
            if length == context + 1 > len(prompt):
                self.notify(notice)
            written.append(token)
            yield token
