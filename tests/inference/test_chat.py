import io
import sys
from functools import partial
from pathlib import Path

import pytest
import transformers

import zoo
from tests.data.tokenizer_kinds import chat, write_rows
from tests.helpers import sharpen
from zoo.data.chat_template import ChatTemplate
from zoo.data.tokenizers import ByteTokenizer
from zoo.inference.chat import Chat
from zoo.inference.generation import PromptCache, new_tokens
from zoo.inference.sampling import Sampler

BLOCKS = {
    "attention": zoo.TransformerDecoderBlock,
    "convolutions": zoo.ConvDecoderBlock,
    "recurrent": partial(zoo.TransformerDecoderBlock, attn=zoo.GatedDeltaNet),
}


def net_of(block=zoo.TransformerDecoderBlock, context_length=256):
    net = sharpen(zoo.GPT(257, 16, 2, 2, context_length, block=block, tie_head=False))
    net.used_vocab_size = 128  # its answers are valid text
    return net


def watch(net):
    read = []
    net.register_forward_pre_hook(lambda _, args: read.append(args[0][0].tolist()))
    return read


def greedy(net, prompt, cache):
    return [token for _, token in new_tokens(net, [prompt], 4, [Sampler(0, None, 1, 0)], (), cache)]


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_kept_cache_gives_the_tokens_of_a_new_one(block):
    net, prompt = net_of(block, 24), [1, 2, 3, 4, 5]
    cache = PromptCache(net)
    read = watch(net)
    prompt += [*greedy(net, prompt, cache), 6, 7]
    read.clear()
    assert greedy(net, prompt, cache) == greedy(net, prompt, None) and read[0] == prompt[-3:]
    for changed in ([*prompt[:6], 9, 9], prompt[:4], prompt[:4], 2 * prompt):  # the last outgrows the context
        assert greedy(net, changed, cache) == greedy(net, changed, None)


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_call_that_was_interrupted_leaves_no_trace(block):
    def interrupt(*_):
        raise KeyboardInterrupt

    net = net_of(block)
    cache = PromptCache(net)
    prompt = [1, 2, *greedy(net, [1, 2], cache), 3]
    with net.blocks[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        greedy(net, prompt, cache)
    assert greedy(net, prompt, cache) == greedy(net, prompt, None)


def test_old_turns_fall_out_and_the_system_prompt_stays():
    net, notices = net_of(context_length=80), []
    talk = Chat(net, ByteTokenizer(), system="Be", max_new_tokens=4, temperature=0, notify=notices.append)
    answers = ["".join(talk.answer(question)) for question in "ab"]
    assert not notices
    read = watch(net)
    answers.append("".join(talk.answer("c")))
    prompt = ChatTemplate(ByteTokenizer()).prompt(chat("b", answers[1], "c", system="Be"))
    assert notices == ["The oldest 2 turns fell out of the context of 80 tokens."]
    assert read[0] == prompt[len("System:\nBe_User:\n") :]
    assert answers[2] == bytes(greedy(net, prompt, None)).decode().lstrip()
    list(talk.answer("long" * 30))
    assert "reads only its end" in notices[-1]


def test_ctrl_c_stops_the_answer_and_not_the_chat(zoo_command, monkeypatch):
    script = iter([*b"ab", None, *b"c\x1b", 256])

    def pick(*_):
        if (token := next(script)) is None:
            raise KeyboardInterrupt
        return token

    net = net_of()
    read = watch(net)
    monkeypatch.setattr("zoo.cli.generation_flags.load", lambda *_, **__: (net, ByteTokenizer()))
    monkeypatch.setattr(Sampler, "__call__", pick)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert zoo_command("chat", "model") == "ab\nc\\x1b\n"
    assert [token for call in read for token in call][:-2] == ChatTemplate(ByteTokenizer()).prompt(
        chat("one", "ab", "two")
    )


@pytest.mark.slow
def test_from_a_text_file_to_a_toy_assistant(fit, zoo_command):
    fit("base", "--model.net.context_length=32", "--trainer.max_steps=2")
    path = write_rows("a.jsonl", [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "yes"}] * 5)
    flags = ["--model.pretrained=base", "--model.lr=0.03", "--trainer.max_steps=40", "--trainer.default_root_dir=run"]
    assert "Try next:   zoo chat run" in zoo_command(
        "fit", "--config=finetune.yaml", "--data.seq_len=32", "--data.path", path, *flags
    )
    assert zoo_command("chat", "run", "--prompt=a", "--temperature=0") == "yes\n"

    zoo_command("export", "run", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained("out").generate(**prompt, max_new_tokens=8)
    assert tokenizer.decode(ids[0]) == "User:\na<|endoftext|>Assistant:\nyes<|endoftext|>"


@pytest.mark.parametrize(("systems", "flag"), [(["Be Ann's."], """ '--system=Be Ann'"'"'s.'"""), (["a", "b"], "")])
def test_the_next_command_has_the_system_prompt_that_all_rows_share(fit, systems, flag):
    path = write_rows(
        "rows.jsonl", [{"messages": chat(f"Hi {n}", "Yo", system=system)} for n, system in enumerate(systems * 10)]
    )
    flags = ["--model.net.context_length=64", "--trainer.max_steps=1", "--trainer.num_sanity_val_steps=-1"]
    output = fit("run", "--data.path", path, *flags)
    assert f"Try next:   zoo chat run{flag}\n" in output and "Before training: val_loss 5." in output


def test_the_chat_preset_refuses_a_table_that_holds_no_conversations(fit, zoo_command):
    fit("base", "--trainer.max_steps=1")
    Path("qa.csv").write_text("question,answer\n" + "Hi,Yo\n" * 50)
    flags = ["--model.pretrained=base", "--data.path=qa.csv", "--data.seq_len=16"]
    error = zoo_command("fit", "--config=chat.yaml", *flags, status=1)
    assert "prompt and completion" in error


def test_an_answer_does_not_walk_the_modules_for_each_token(monkeypatch):
    def n_walks(n_tokens):
        net, walks = net_of(), []
        modules = net.modules
        monkeypatch.setattr(net, "modules", lambda: walks.append(1) or modules())
        list(Chat(net, ByteTokenizer(), max_new_tokens=n_tokens, temperature=0).answer("a"))
        return len(walks)

    assert n_walks(8) == n_walks(2)
