"""What validation scores is never trained on, and each guard holds for text and for conversations alike."""

import json

import pytest
import tokenizers

import zoo
from tests.checks.parts import IgnoresDocuments
from tests.data.test_corpus import joined
from tests.data.test_formats import write
from tests.data.test_mixtures import opened
from tests.data.test_token_files import write_shard
from tests.data.tokenizer_kinds import chat, write_chats, write_rows
from tests.helpers import metrics
from zoo.batch import IGNORE
from zoo.data import token_files

ROWS = {
    "documents": lambda text: {"text": text},
    "conversations": lambda text: {"messages": chat("?", text)},
    "rows": lambda text: {"input_ids": list(text.encode())},
}
SEQ_LEN = {"documents": 8, "conversations": 64, "rows": 8}


def letters(batch):
    return {chr(token) for token in batch.targets.flatten().tolist() if token != IGNORE and chr(token).isalpha()} - {
        "Ā"
    }


def trained(data):
    return letters(data.training_batch(range(4 * data.n_windows)))


def scored(data):
    parts = getattr(data.windows, "parts", [data.windows])
    return set().union(*(letters(part.validation_batch(range(part.n_validation))) for part in parts))


def write_letters(path, names, noun="documents"):
    """A row for each letter."""
    write(path, "".join(json.dumps(ROWS[noun](name * 20)) + "\n" for name in names))
    return path


@pytest.mark.parametrize("noun", ROWS)
def test_repeats_of_training_are_not_scored(noun):
    data = opened(write_letters("a.jsonl", "abcdefaxby", noun), val_share=0.4, seq_len=SEQ_LEN[noun])
    assert trained(data) == set("abcdef") and scored(data) == set("xy")
    assert f"Not scored, as they occur in training too: 2 of 4 validation {noun}." in data.notes()
    clean = opened(write_letters("b.jsonl", "abcdefxy", noun), val_share=0.25, seq_len=SEQ_LEN[noun])
    targets = [one.validation_batch(range(one.n_validation_windows)).targets.flatten() for one in (data, clean)]
    assert sorted(targets[0].tolist()) == sorted(targets[1].tolist())
    assert (data.n_validation_windows, data.tokens_per_byte) == (clean.n_validation_windows, clean.tokens_per_byte)


@pytest.mark.parametrize("noun", ROWS)
def test_validation_of_nothing_but_repeats_is_refused(noun):
    with pytest.raises(ValueError, match=f"all of its validation {noun} occur in training too"):
        opened(write_letters("a.jsonl", "abcdefghij" * 2, noun), seq_len=SEQ_LEN[noun])


@pytest.mark.slow
def test_a_toy_that_repeats_a_few_rows_trains_without_a_score(fit, zoo_command):
    flags = ["--model.net.context_length=64", "--trainer.max_steps=2"]
    toy = f"--data.path={write_letters('toy.jsonl', 'ab' * 9, 'conversations')}"
    assert "Not validated" in fit("alone", *flags, toy)
    assert metrics("alone")[-1]["step"] == 2 and not any("val_loss" in row for row in metrics("alone"))
    assert "is held out" in zoo_command("validate", "alone", status=1)
    compared = ["tiny.yaml", "--out=out", "--vary=model.lr=0.1,0.2", *flags, toy]
    assert "occurs in training too" in zoo_command("compare", *compared, status=1)

    fit("mixed", *flags, "--data.path=[toy.jsonl, corpus.txt]")
    last = metrics("mixed")[-1]
    assert last["val_loss"] == last["val_loss_corpus"] and "val_loss_toy" not in last


def test_a_repeat_is_found_in_another_format_and_with_other_line_breaks():
    write("set/a.txt", "a" * 20 + "\r\n\r\n")
    assert scored(opened("set", val_path=write_letters("v.jsonl", "ax"))) == {"x"}


def test_the_text_in_which_validation_begins_is_scored_unless_training_has_all_of_it():
    assert scored(opened(write_letters("a.jsonl", "abcx"), val_share=0.4)) == {"c", "x"}
    assert scored(opened(write_letters("b.jsonl", "cbcx"), val_share=0.4)) == {"x"}


def test_repeats_in_token_files(monkeypatch):
    for name, names in {"train": "abc", "val": "axby"}.items():
        write_shard(f"set/{name}.bin", [*joined(name * 20 for name in names), 256])
    data = opened("set")
    assert scored(data) == set("xy") and "2 of 4 validation documents" in data.notes()[-1]
    assert data.tokens_per_byte == pytest.approx(41 / 40, abs=0.03)
    monkeypatch.setattr(token_files, "MAX_SEARCHED", 99)
    assert "too large to search" in opened("set").notes()[-1]


@pytest.mark.parametrize("noun", ROWS)
def test_a_repeat_in_another_corpus_of_a_mixture(noun):
    paths = [write_letters("a.jsonl", "abcdxy", noun), write_letters("b.jsonl", "exfgzw", noun)]
    assert scored(opened(paths, val_share=1 / 3, seq_len=SEQ_LEN[noun])) == set("yzw")


def test_a_val_path_in_the_folder_of_another_corpus():
    for path, name in {"web/a.txt": "a", "web/held.txt": "x", "books.txt": "b", "web/z.txt": "c"}.items():
        write(path, name * 200)
    data = opened([{"path": "web"}, {"path": "books.txt", "val_path": "web/held.txt"}])
    assert trained(data) == set("abc") and "x" in scored(data) and "Left to another corpus: held.txt" in data.notes()[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_is_listed_beside_its_folder(order):
    write("web/a.txt", "a" * 170 + "x" * 18)
    write("web/b.txt", "b" * 170 + "y" * 18)
    data = opened(["web", "web/a.txt"][::order])
    assert trained(data) == set("ab") and scored(data) >= set("xy")


def test_a_file_that_is_listed_twice_and_cut_at_two_places(corpus):
    assert opened([{"path": corpus, "name": "one"}, corpus]).n_windows
    with pytest.raises(ValueError, match="has no file of its own"):
        opened([{"path": corpus, "name": "one", "val_share": 0.5}, corpus])


@pytest.mark.parametrize("name", ["val", "valset", "eval", "validation_00", "dev", "web-VALID"])
def test_token_files_that_are_named_as_held_out(name):
    for stem, letter in {"train": "a", "interval": "b", name: "x", "test": "y"}.items():
        write_shard(f"set/{stem}.bin", [ord(letter)] * 99)
    data = opened("set")
    assert trained(data) == set("ab") and scored(data) == {"x"} and "not read: 1 file (test.bin)" in data.notes()[0]


@pytest.mark.parametrize("noun", ROWS)
@pytest.mark.parametrize("layout", ["{}/data-00000.jsonl", "data/{}-00000-of-00001.jsonl", "{}/train-00000.jsonl"])
def test_the_splits_of_a_data_set(layout, noun):
    for split, names in {"train": "abcdefghij", "test": "z"}.items():
        write_letters(f"set/{layout.format(split)}", names, noun)
    data = opened("set", seq_len=SEQ_LEN[noun])
    assert trained(data) == set("abcdefghi") and scored(data) == {"j"}
    write_letters(f"set/{layout.format('validation')}", "x", noun)
    data = opened("set", seq_len=SEQ_LEN[noun])
    assert trained(data) == set("abcdefghij") and scored(data) == {"x"}
    data = opened("set", val_path=f"set/{layout.format('test')}", seq_len=SEQ_LEN[noun])
    assert trained(data) == set("abcdefghij") and scored(data) == {"z"}


def test_plain_text_is_a_split_only_beside_a_like_file_for_training():
    for name, letter in {"blood test.txt": "a", "test_app.py": "b", "train.py": "c", "wiki.train.raw": "d"}.items():
        write(f"set/{name}", letter * 99)
    write("set/wiki.valid.raw", "x" * 99)
    assert trained(opened("set")) == set("abcd") and scored(opened("set")) == {"x"}


def test_variants_that_score_different_rows_do_not_compare(corpus, zoo_command):
    paths = [
        write_letters(name, names) for name, names in {"a.jsonl": "abc", "b.jsonl": "abx", "v.jsonl": "xy"}.items()
    ]
    flags = ["tiny.yaml", "--out=out", "--data.val_path=v.jsonl", "--vary", f"data.path={paths[0]},{paths[1]}"]
    assert "different validation text" in zoo_command("compare", *flags, status=1)


def test_a_tokenizer_that_loses_conversations_is_not_compared(corpus, zoo_command):
    lossy = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    lossy.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    lossy.save("tokenizer.json")
    flags = ["tiny.yaml", "--out=out", f"--data.path={write_chats()}", "--model.net.context_length=48"]
    output = zoo_command("compare", *flags, "--vary", "data.tokenizer=tokenizer.json,bytes", status=1)
    assert "turns it into its unknown token" in output


def test_a_part_that_leaks_between_documents_does_not_train_on_conversations(fit):
    zoo.register(IgnoresDocuments)
    flags = ["--model.net.block.attn=IgnoresDocuments", "--model.net.context_length=48", "--trainer.max_steps=1"]
    assert "position 0 of a document changed" in fit("run", *flags, f"--data.path={write_chats()}", status=1)


@pytest.mark.slow
def test_control_characters_in_a_name_do_not_reach_the_terminal(fit):
    name = "\x1b]0;title\x07\x9b2J\r\u202e"
    write(f"set/{name}.txt", "some words " * 30)
    write(f"set/.{name}", "hidden")
    write_rows(f"{name}.jsonl", [{"text": 1}])
    outputs = [fit("one", "--data.path=set"), fit("two", f"--data.path=set/{name}.txt")]
    outputs += [fit("three", f"--data.path={path}", status=1) for path in (f"{name}.jsonl", f"{name}.csv")]
    for output in outputs:
        assert r"\x1b]0;title\x07\x9b2J\r\u202e" in output and set(output).isdisjoint("\x1b\x07\x9b\u202e")
