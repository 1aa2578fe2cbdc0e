"""Running a chat template, which is a program in Jinja that came with a model."""

import json
from collections.abc import Iterable
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zoo.errors import ZooError

MAX_STEPS = 1_000_000  # passes through a loop, for one conversation
_STEPS_PER_CALL = 5


class TemplateRefusal(ZooError):
    """The template failed on one conversation, and may still take another."""


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """One template, with the options and helpers that transformers gives it, and a limit on its work."""

    def __init__(self, source: str) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.globals["raise_exception"] = _raise_exception
        self.globals["dict"] = lambda *args, **kwargs: dict(*args, **kwargs)  # the class's methods can change a dict
        self.filters |= {"tojson": _to_json, "count_steps": self._count_loop}
        self.n_steps = self._last_step = 0  # of all renderings so far, and the last that the present one may take
        try:
            tree = self.parse(source)
            self.variables = meta.find_undeclared_variables(tree)
            for loop in list(tree.find_all(nodes.For)):
                # The name keeps Jinja from running the filter once, as it compiles a loop over a constant.
                loop.iter = nodes.Filter(loop.iter, "count_steps", [nodes.Name("messages", "load")], [], None, None)
            self._template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        except (TemplateError, TypeError, SyntaxError, RecursionError) as error:
            raise ZooError(f"The chat template is not valid Jinja: {error}") from None

    def render(self, variables: dict[str, Any]) -> str:
        self._last_step = self.n_steps + MAX_STEPS
        try:
            return self._template.render(variables)
        except ZooError:
            raise
        except Exception as error:  # a program may fail in any way
            cause = str(error).rstrip(".")
            raise TemplateRefusal(f"The chat template refuses this conversation: {cause:.200}.") from None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._count(_STEPS_PER_CALL)
        return super().call(*args, **kwargs)

    def _count_loop(self, items: Iterable[Any], _: Any) -> list[Any]:
        items = list(items)
        self._count(len(items) + 1)
        return items

    def _count(self, steps: int) -> None:
        self.n_steps += steps
        if self.n_steps > self._last_step:
            raise ZooError(f"The chat template loops for more than the limit of {MAX_STEPS:,} steps.")


class _GenerationTag(Extension):
    """Some templates put `{% generation %}` around answers. We find those anyway, so only its body is kept."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
