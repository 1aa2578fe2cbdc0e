"""`data.chat_template`, with the template that the docs offer for tool calls."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

import zoo
from tests.data.templates import template, tokenizer_for
from tests.data.tokenizer_kinds import chat, write_chats, write_rows
from tests.helpers import ROOT
from zoo.data.chat_template import with_switches, with_template
from zoo.data.tokenizers.settings import MORE_TEMPLATES, TOKENIZER_CONFIG, TokenizerSettings
from zoo.errors import ZooError
from zoo.io.export import export
from zoo.training import TextData

TOOLS = [{"type": "function", "function": {"name": "add"}}]


def row(n):
    call = {"type": "function", "function": {"name": "add", "arguments": {"n": n}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(n + 1)}]
    return {"tools": TOOLS, "messages": [*chat(f"{n}?"), *turns, {"role": "assistant", "content": "Done"}]}


def test_a_model_without_tools_learns_them_from_a_template_that_goes_with_it(zoo_command):
    chatml = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer = tokenizer_for(chatml)
    export(zoo.GPT(tokenizer.vocab_size, 16, 2, 1, 256), tokenizer, "source")
    path = write_rows("tools.jsonl", [row(n) for n in range(10)])
    flags = ["--config=chat.yaml", "--model.pretrained=source", f"--data.path={path}"]
    assert "--data.chat_template" in zoo_command("preview", *flags, status=1)
    assert "--data.chat_template" in zoo_command("preview", *flags, "--data.drop=tools", status=1)

    flags.append(f"--data.chat_template={shutil.copy(ROOT / 'examples/tools.jinja', '.')}")
    shown = zoo_command("preview", *flags, "--samples=1").split(" trained\n")[1]
    assert '⟦<tool_call>{"name": "add", "arguments": {"n": 0}}</tool_call><|im_end|>⟧' in shown
    assert "⟦Done<|im_end|>⟧" in shown
    zoo_command("fit", *flags, "--trainer.max_steps=1", "--trainer.default_root_dir=run")
    Path("tools.jinja").unlink()
    assert "val_loss" in zoo_command("validate", "run")
    zoo_command("export", "run", "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert theirs.apply_chat_template(row(0)["messages"], TOOLS, tokenize=False) == re.sub("[⟦⟧]", "", shown)


def test_an_export_holds_no_earlier_template():
    tokenizer, source = tokenizer_for(template()), template(start="{{ mood }}")
    Path("mine.jinja").write_text(source)
    in_config = TokenizerSettings({TOKENIZER_CONFIG: {"chat_template": source}})
    for_tools = in_config.with_files({f"{MORE_TEMPLATES}/tool_use.jinja": template()})
    changed = {
        "replaced": with_template(tokenizer.with_settings(for_tools), "mine.jinja"),
        "switched": with_switches(tokenizer.with_settings(in_config), {"mood": "glad"}),
    }
    for folder, one in changed.items():
        export(zoo.GPT(one.vocab_size, 16, 2, 1, 16), one, folder)
        assert "chat_template" not in json.loads(Path(folder, TOKENIZER_CONFIG).read_text())
        assert [file.name for file in Path(folder).rglob("*.jinja")] == ["chat_template.jinja"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"\xff", "in UTF-8"), (b"Hello", "not a chat template"), (b"{% for %}", "not valid")],
)
def test_a_bad_template_is_refused(content, message):
    if content:
        Path("mine.jinja").write_bytes(content)
    with pytest.raises(ZooError, match=message):
        _ = TextData(write_chats(), chat_template="mine.jinja").tokenizer
