import random
import sys

import pytest
import tokenizers

from tests.inference.test_generation import Reciter
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer
from zoo.inference.text import stream

TEXT = "日本語の文 é🙂 and words "


def streamed(monkeypatch, tokenizer, ids):
    monkeypatch.setattr("zoo.inference.text.new_tokens", lambda *_, **options: enumerate(ids))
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
