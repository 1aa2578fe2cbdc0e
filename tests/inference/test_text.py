import json
import random
import sys
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import torch

import zoo
from tests.helpers import sharpen
from tests.inference.test_generation import Reciter
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer
from zoo.inference.text import completions, stream

TEXT = "日本語の文 é🙂 and words "


def streamed(monkeypatch, tokenizer, ids):
    monkeypatch.setattr("zoo.inference.text.new_tokens", lambda *_, **options: ((0, token) for token in ids))
    return stream(None, tokenizer, "a")


def fallback_tokenizer():
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "</s>"]
    bpe = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return LibraryTokenizer(tokenizer, 257)


@pytest.mark.parametrize("make", [ByteTokenizer, lambda: LibraryTokenizer.train([TEXT] * 9, 270)])
def test_streaming_equals_decoding_at_once(make, monkeypatch):
    tokenizer, draw = make(), random.Random(0)
    sound = tokenizer.encode(TEXT)
    broken = [token for token in range(tokenizer.vocab_size) if tokenizer.decode([token]).endswith("\ufffd")]
    for _ in range(200):
        ids = [*draw.choices(broken, k=draw.randrange(30)), *sound[: draw.randrange(len(sound))]] * 2
        assert "".join(streamed(monkeypatch, tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("n_invalid", range(1, 20))
def test_text_after_invalid_fallback_bytes_is_kept(n_invalid, monkeypatch):
    ids = [*[0xFF] * n_invalid, *"日本".encode(), 256, *"語".encode(), 256]
    assert "".join(streamed(monkeypatch, fallback_tokenizer(), ids)).endswith("a語a")


@pytest.mark.parametrize("make", [ByteTokenizer, fallback_tokenizer])
def test_invalid_bytes_are_decoded_a_few_at_a_time(make, monkeypatch):
    tokenizer, lengths = make(), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(streamed(monkeypatch, tokenizer, [0xFF] * 1000)) == "\ufffd" * 1000
    assert max(lengths) <= 12


@pytest.mark.parametrize(
    ("terminal", "wanted"), [(True, "\\x07a\\x1b[2J\\x9b\\r\té\n\n"), (False, "\aa\x1b[2J\x9b\r\té\n")]
)
def test_only_a_pipe_gets_escape_codes(terminal, wanted, zoo_command, monkeypatch):
    net = Reciter([*"a\x1b[2J\x9b\r\té\n".encode(), 256])
    monkeypatch.setattr("zoo.cli.generation_flags.load", lambda _, dtype: (net, ByteTokenizer()))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert zoo_command("generate", "model", "--prompt=\a") == wanted


PROMPTS = ["the cat", "", " a\nb ", "é🙂", "a prompt that is longer than the whole context", "x", "the cat"]


def joined(texts):
    return ["".join(pieces) for pieces in texts]


def noisy_model(attn=zoo.MultiHeadAttention):
    block = partial(zoo.TransformerDecoderBlock, attn=attn)
    net = sharpen(zoo.GPT(257, 16, 2, 2, 24, block=block, tie_head=False))
    net.used_vocab_size = 128  # ASCII, so that stop strings occur
    return net


@pytest.mark.parametrize("attn", [zoo.MultiHeadAttention, zoo.KimiDeltaAttention])
@pytest.mark.parametrize("options", [{"temperature": 0.0}, {"seed": 1, "top_k": 9, "stride": 5}])
def test_batches_give_each_prompt_the_text_that_it_gets_alone(attn, options):
    net, tokenizer = noisy_model(attn), ByteTokenizer()

    def alone(**more):
        return ["".join(stream(net, tokenizer, prompt, 10, **options, **more)) for prompt in PROMPTS]

    whole = alone()
    stop = [whole[0][4:6], whole[3][7]]
    stopped = alone(stop=stop)
    assert len(set(map(len, stopped))) > 1
    assert joined(completions(net, tokenizer, PROMPTS, 10, batch_size=3, **options)) == whole
    assert joined(completions(net, tokenizer, PROMPTS, 10, batch_size=3, stop=stop, **options)) == stopped


def test_a_batch_ends_when_its_last_text_does():
    scripts, calls = [b"ab.cdefgh", [*b"x", 256, *b"yyyyyyy"], b"klmn.opqr"], []

    def recite(module, args, logits):
        calls.append(len(logits))
        return torch.nn.functional.one_hot(torch.tensor([[one[len(calls) - 1]] for one in scripts]), 257).float()

    net = zoo.GPT(257, 16, 2, 1, 24).train()
    zoo.generate(net, [[1]], 1)  # its first use of the cache is checked, with calls of its own
    net.register_forward_hook(recite)
    assert joined(completions(net, ByteTokenizer(), ["a", "bb", "c"], 9, 0.0, stop=".")) == ["ab", "x", "klmn"]
    assert calls == [3] * 5 and net.training


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", "\ufeffthe cat\r\n\r\n \t\r\n a\u2028b \r\né", ["the cat", " a\u2028b ", "é"]),
        (
            "P.JSONL",
            '\ufeff{"id": 7, "prompt": "a\\nb"}\r\n\r\n{"prompt": ""}\n\ufeff{"prompt": "é"}',
            ["a\nb", "", "é"],
        ),
    ],
)
def test_the_command_continues_a_file_of_prompts(name, content, prompts, zoo_command, monkeypatch):
    net = noisy_model()
    monkeypatch.setattr("zoo.cli.generate.open_model", lambda args: (net, ByteTokenizer()))
    Path(name).write_bytes(content.encode())
    command = ["generate", "run", "--temperature=0", "--max_new_tokens=6"]
    rows = [json.loads(line) for line in zoo_command(*command, "--prompts", name, "--batch_size=2").splitlines()]
    assert [row["prompt"] for row in rows] == prompts
    for row in rows:
        assert row["prompt"] + row["completion"] == zoo_command(*command, "--prompt", row["prompt"])


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("p.txt", None, [], "Could not read --prompts p.txt"),
        ("p.txt", b"\xef\xbb\xbf\r\n \n", [], "holds no prompts"),
        ("p.txt", b"a\ncaf\xe9\n", [], "line 2 holds bytes that are not UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), [], "line 1 holds a NUL byte"),
        ("p.csv", b"prompt\na\n", [], "cannot read a table"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', [], "line 3 is not JSON"),
        ("p.jsonl", b'{"text": "a"}', [], 'line 1 has no text under "prompt"'),
        ("p.jsonl", b'{"prompt": [{"role": "user"}]}', [], 'line 1 has no text under "prompt"'),
        ("p.json", b'["a", "b"]', [], 'line 1 has no text under "prompt"'),
        ("p.jsonl", b'{"prompt": "\\ud83d"}', [], "line 1 holds bytes that are not UTF-8"),
        ("p.txt", b"a", ["--batch_size=0"], "--batch_size must be greater than 0"),
        ("p.txt", b"a", ["--prompt=b"], "not allowed with"),
        ("p.txt", b"a", ["--stop="], "A stop string cannot be empty"),
        ("p.txt", b"a", ["--top_p=2"], "top_p must be"),
        ("p.txt", b"a", ["--max_new_tokens=-1"], "max_new_tokens must be"),
    ],
)
def test_bad_prompts_are_refused_before_the_model_loads(name, content, flags, message, zoo_command, monkeypatch):
    monkeypatch.setattr("zoo.cli.generate.open_model", lambda args: pytest.fail("The model was loaded."))
    if content is not None:
        Path(name).write_bytes(content)
    error = zoo_command("generate", "run", "--prompts", name, *flags, status=1)
    assert message in error and len(error.splitlines()) == 1
