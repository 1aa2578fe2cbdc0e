import gzip
import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from zoo.data import documents
from zoo.data.corpus import Corpus
from zoo.data.store import open_store
from zoo.data.tokenizers import ByteTokenizer

TEXTS = ["première ligne\nsecond €\n", "two\n", "line\u2028separator <|endoftext|>\n"]
TEXT = "".join(TEXTS)
JSONL = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def tokens_of(path, **options):
    store = open_store(Corpus(str(path), **options), ByteTokenizer())
    return store.train.tokens.tolist(), store.val.tokens.tolist()


def joined(texts):
    return [token for text in texts for token in (256, *text.encode())][1:]


SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text[:-1].encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("name", ["a.txt", "my fïle [1].TXT", "a.txt.gz", "a.jsonl", "A.JSONL.GZ", "a.json.gz"])
def test_files_as_people_save_them(name, save):
    text, wanted = (JSONL, joined(TEXTS)) if "json" in name.lower() else (TEXT, joined([TEXT]))
    Path(name).write_bytes(gzip.compress(save(text)) if name.lower().endswith("gz") else save(text))
    assert tokens_of(name, val_share=0) == (wanted, [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings(encoding):
    Path("a.txt").write_bytes("one\ncafé €\n".encode(encoding))
    with pytest.raises(ValueError, match=r"a\.txt, line [12].*--data\.encoding"):
        tokens_of("a.txt")
    assert tokens_of("a.txt", encoding=encoding, val_share=0)[0] == joined(["one\ncafé €\n"])


def test_field_values_stay_as_they_are():
    values = ["a\r\nb", "\ufeffc"]
    Path("a.jsonl").write_text("\n  \n".join(json.dumps({"body": value}) for value in values))
    pyarrow.parquet.write_table(pyarrow.table({"body": values}), "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        assert tokens_of(name, field="body", val_share=0)[0] == joined(values)


def test_folders_and_globs():
    for name in ("d/b.txt", "d/a.md", "d/sub/c.txt", "d/.hidden", "d/.git/e.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{name}\n")
    assert tokens_of("d", val_share=0)[0] == joined(["d/a.md\n", "d/b.txt\n", "d/sub/c.txt\n"])
    assert tokens_of("d/**/*.txt", val_share=0)[0] == joined(["d/b.txt\n", "d/sub/c.txt\n"])
    assert tokens_of("d", val_path="d/sub") == (joined(["d/a.md\n", "d/b.txt\n"]), joined(["d/sub/c.txt\n"]))


@pytest.mark.parametrize("seed", range(20))
def test_the_splits_hold_all_the_text_once(seed, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 16)
    draw = random.Random(seed)
    texts = ["".join(draw.choices("ab é\n€", k=draw.randint(1, 90))) for _ in range(draw.randint(1, 5))]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    share, whole = draw.random(), "".join(texts).encode()
    train, val = (bytes(token for token in split if token < 256) for split in tokens_of("a.jsonl", val_share=share))
    assert train + val == whole and 0 <= int(len(whole) * (1 - share)) - len(train) < 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"Text": "b"}\n', r"line 2 has no field 'text'.*--data\.field.*mean Text"),
        ("a.jsonl", b'{"text": null}\n', "line 1: 'text' is None"),
        ("a.jsonl", b'["a"]\n', "line 1 is not a JSON object"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: .*surrogate"),
        ("a.jsonl", b"[" * 100_000, "line 1 nests too deeply"),
        ("a.jsonl", b" " * 300_000, "line 1 is longer than the limit"),
        ("a.txt", b"fine\n" * 30_000 + b"\xff", "line 30001: the byte 0xff"),
        ("a.txt", b"", "is empty"),
        ("a.txt.gz", gzip.compress(b"a" * 999)[:-9], "not a whole gzip file"),
        ("a.parquet", b"nonsense", "not a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(name, content, message, monkeypatch):
    monkeypatch.setattr("zoo.data.sources.MAX_LINE", 200_000)
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tokens_of(name)
