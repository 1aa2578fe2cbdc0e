import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.data.test_cache import leave_released_store, opened
from zoo.data import documents, tokenising
from zoo.data.corpus import Corpus
from zoo.data.store import open_store
from zoo.data.tokenizers import LibraryTokenizer, rebuild

VOCAB = {"<unk>": 0, "</s>": 1, "a": 2, " ": 3, "\n": 4}


def library(model, pre_tokenizer=None, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    return LibraryTokenizer(tokenizer, 1)


def words():
    return library(models.WordLevel(VOCAB, "<unk>"), pre_tokenizers.WhitespaceSplit())


def byte_level():
    tokenizer = LibraryTokenizer.train(["a  bé b"], 300).as_library()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return LibraryTokenizer(tokenizer, 0)


@pytest.mark.parametrize(
    ("make", "line", "lost"),
    [
        (lambda: library(models.BPE(VOCAB, [], unk_token="<unk>")), "a bé\n", 3 / 6),
        (lambda: library(models.BPE(VOCAB, [], unk_token="<unk>", fuse_unk=True)), "a bé\n", 3 / 6),
        (lambda: library(models.BPE(VOCAB, []), pre_tokenizers.WhitespaceSplit()), "a bbb\n", 4 / 6),
        (lambda: library(models.BPE(VOCAB, [])), "a bbb\n", 3 / 6),
        (lambda: library(models.BPE(VOCAB, []), None, normalizers.Replace("b", "")), "a bbb\n", 3 / 6),
        (lambda: library(models.Unigram([(word, -1.0) for word in VOCAB], 0)), "a bé\n", 3 / 6),
        (words, "a a a\n", 0),
        (words, "a     a\n", 4 / 8),
        (words, "b c d\n", 1),
        (byte_level, "a     bé 🙂\n", 0),
    ],
)
def test_the_share_of_text_that_is_lost(make, line, lost):
    Path("a.txt").write_text(line * 200, encoding="utf-8")
    store = opened("a.txt", make())
    assert store.lost_share == pytest.approx(lost, abs=0.005)
    assert f"{lost:.0%} of the text" in store.warning if lost else store.warning is None


def test_the_loss_is_sampled_evenly_and_validation_counts_alone(monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 60)
    monkeypatch.setattr(tokenising, "LOSS_SAMPLE", 2000)
    Path("a.txt").write_text("a a\n" * 3000 + "b b\n" * 2000)
    store = open_store(Corpus("a.txt", val_share=0.2), words())
    assert (store.train.lost_share, store.lost_share) == pytest.approx((0.25, 1), abs=0.04)


def test_the_loss_is_known_for_a_released_store():
    Path("a.txt").write_text("a b\n" * 200)
    folder = leave_released_store("a.txt", "a b\n" * 200, words())
    assert opened("a.txt", words()).lost_share == pytest.approx(0.5, abs=0.005)
    assert list(folder.parent.glob("*/")) == [folder]


def test_saved_settings_do_not_change_the_ids():
    text = "the cat sat on the mat " * 20
    plain = LibraryTokenizer.train([text], 280)
    saved = Tokenizer.from_str(plain.describe()["json"])
    saved.model.dropout = 0.5
    saved.enable_padding(length=999)
    saved.enable_truncation(3)
    saved.save("tokenizer.json")
    tokenizer = LibraryTokenizer.open("tokenizer.json")
    for each in (tokenizer, rebuild(tokenizer.describe())):
        assert each.encode(text) == each.encode_many([text])[0].tolist() == plain.encode(text)
    assert json.loads(tokenizer.describe()["json"])["model"]["dropout"] == 0.5  # released runs are known by this


def test_a_released_store_that_dropout_shaped_is_not_used():
    Path("a.txt").write_text("aa\n")
    tokenizer = library(models.BPE(VOCAB | {"aa": 5}, [("a", "a")], dropout=0.5))
    folder = leave_released_store("a.txt", "aa\n", tokenizer)
    (folder / "train.bin").write_bytes(bytes([2, 0, 4, 0]))
    assert opened("a.txt", tokenizer).train.tokens.tolist() == [5, 4]


def test_a_tokenizer_that_fails_on_unknown_words():
    tokenizer = library(models.WordLevel({"x": 0, "y": 1}), pre_tokenizers.WhitespaceSplit())
    assert tokenizer.encode("x x") == [0, 0]
    Path("a.txt").write_text("x z")
    with pytest.raises(ValueError, match="cannot encode this text"):
        opened("a.txt", tokenizer)


@pytest.mark.parametrize(
    "fields", [{"kind": "other"}, {"json": "{"}, {"json": None}, {"end_of_text": 5}, {"end_of_text": "1"}], ids=str
)
def test_a_stored_tokenizer_with_bad_fields(fields):
    with pytest.raises(ValueError, match="The stored tokenizer"):
        rebuild(words().describe() | fields)


@pytest.mark.parametrize("named", [3, ["</s>"], {"text": "</s>"}])
def test_an_end_of_text_that_is_no_text(named):
    words().as_library().save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    with pytest.raises(ValueError, match="eos_token must be"):
        LibraryTokenizer.open("tokenizer.json")
