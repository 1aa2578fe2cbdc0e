from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from tests.helpers import ROOT
from zoo.data import documents, store
from zoo.data.corpus import Corpus
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer, rebuild

ODD_TEXT = "a <|endoftext|> b\r\n\té€🙂  \x00"


def test_a_store_is_built_once_and_again_when_its_inputs_change(corpus, builds):
    with ThreadPoolExecutor(3) as ranks:
        first, *_ = ranks.map(lambda _: store.open_store(Corpus(str(corpus)), ByteTokenizer()), range(3))
    assert len(builds) == 1
    store.open_store(Corpus(str(corpus)), 300)
    store.open_store(Corpus(str(corpus)), 300)
    assert len(builds) == 2
    corpus.write_bytes(corpus.read_bytes().replace(b"cat", b"cow", 1))
    assert store.open_store(Corpus(str(corpus)), ByteTokenizer()).train.digest != first.train.digest


def test_an_interrupted_or_damaged_store_is_built_again(corpus, monkeypatch):
    def tokens():
        return bytes(store.open_store(Corpus(str(corpus), val_share=0), ByteTokenizer()).train.tokens.tolist())

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ByteTokenizer, "encode_many", lambda *_: 1 / 0)
        tokens()
    assert tokens() == corpus.read_bytes()
    next(store.cache_folder().glob("*/train.bin")).write_bytes(b"ab")
    assert tokens() == corpus.read_bytes()


def test_a_bpe_learns_from_the_training_split_alone_and_always_the_same(corpus, monkeypatch):
    Path("val.txt").write_text("zyzzyva " * 999)
    first = store.open_store(Corpus(str(corpus), "val.txt"), 290).tokenizer
    assert first.vocab_size == 290 and len(first.encode(" the")) == 1 and len(first.encode("zyzzyva")) == 7
    monkeypatch.setenv("ZOO_CACHE", "elsewhere")
    assert store.open_store(Corpus(str(corpus), "val.txt"), 290).tokenizer.describe() == first.describe()


def test_tokenising_in_pieces_equals_tokenising_at_once(monkeypatch):
    text = (ROOT / "zoo" / "registry.py").read_text() + "漢字。\n" * 200
    Path("a.txt").write_text(text, encoding="utf-8")
    tokenizer = LibraryTokenizer.train([text], 600)
    monkeypatch.setattr(documents, "PIECE", 100)
    assert store.open_store(Corpus("a.txt", val_share=0), tokenizer).train.tokens.tolist() == tokenizer.encode(text)


def test_ids_above_65535_survive_and_end_of_text_is_added():
    wide = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, unk_token="w0"))
    wide.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wide.enable_truncation(1)
    wide.save("tokenizer.json")
    Path("a.jsonl").write_text('{"text": "w69999 w1"}\n{"text": "w65536"}')
    opened = store.open_store(Corpus("a.jsonl", val_share=0), LibraryTokenizer.open("tokenizer.json"))
    assert opened.train.tokens.tolist() == [69_999, 1, 70_000, 65_536]


@pytest.mark.parametrize("make", [ByteTokenizer, lambda: LibraryTokenizer.train([ODD_TEXT] * 9, 300)])
def test_text_that_spells_a_special_token_stays_text(make):
    tokenizer = rebuild(make().describe())
    ids = tokenizer.encode(ODD_TEXT)
    assert tokenizer.end_of_text not in ids and tokenizer.decode(ids) == ODD_TEXT
    assert tokenizer.encode_many([ODD_TEXT])[0].tolist() == ids
