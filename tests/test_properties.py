"""Seeded random cases for the readers of rows and settings, and for masks."""

import csv
import gzip
import io
import json
import random
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import torch

import zoo
from tests.data.test_conversations import FORMS
from tests.data.test_preferences import FORMS as PAIR_FORMS
from tests.data.tokenizer_kinds import write_rows
from zoo.cli.settings import Settings
from zoo.components.attend import own_coords
from zoo.data import conversations, documents, preferences
from zoo.data.corpus import Corpus
from zoo.errors import ZooError
from zoo.kernels.masks import Mask
from zoo.values import RawScalar, convert, dump_yaml

SEEDS = range(20)
PIECES = [*"ab 09,;|\t\n\"'\\#:-{}[]*&!%@é漢😀\u2028", "null", "no", "1e3", "010", ": ", " #", "text"]
VALUES = [None, "", "a", "[", "[]", 0, 1.5, True, [], ["a"], [[]], [{}], [None], {}, {"role": []}, {"messages": 1}]


def some_text(draw):
    return "".join(draw.choices(PIECES, k=draw.randint(1, 8)))


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_give_their_texts_however_they_are_saved(seed):
    draw = random.Random(seed)
    for suffix in ("jsonl", "json", "csv", "tsv"):
        texts, newline = [f"x{some_text(draw)}" for _ in range(6)], draw.choice(["\n", "\r\n"])
        rows = [dict(draw.sample([("text", text), ("id", some_text(draw))], 2)) for text in texts]
        if suffix == "jsonl":
            saved = (newline * draw.randint(1, 2)).join(json.dumps(row, ensure_ascii=seed % 2) for row in rows)
        elif suffix == "json":
            saved = json.dumps(rows, indent=draw.choice([None, 2])).replace("\n", newline)
        else:
            style = {"delimiter": "\t" if suffix == "tsv" else draw.choice(",;"), "lineterminator": newline}
            quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            writer = csv.DictWriter(table := io.StringIO(), list(rows[0]), quoting=quoting, **style)
            writer.writeheader()
            writer.writerows(rows)
            saved = table.getvalue()
        data, is_compressed = saved.encode(draw.choice(["utf-8", "utf-8-sig"])), draw.random() < 0.3
        path = Path(f"rows.{suffix}{'.gz' * is_compressed}")
        path.write_bytes(gzip.compress(data) if is_compressed else data)
        assert [piece.text for piece in documents.read(Corpus(path).sources, "text")] == texts


def damaged(value, draw):
    """The value with one thing in it replaced or removed."""
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.2:
        return draw.choice(VALUES)
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = damaged(copy[key], draw)
    if draw.random() < 0.2:
        del copy[key]
    return copy


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_row_is_read_as_messages_or_refused_with_its_place(seed):
    draw = random.Random(seed)
    cases = [(conversations.read, "messages", row) for row in FORMS.values()]
    pairs = [form("why?", "so", "no") for form in PAIR_FORMS.values()]
    cases += [(preferences.read, next(key for key in row if key in documents.PREFERENCE_FIELDS), row) for row in pairs]
    for (read, field, row), _ in product(cases, range(5)):
        write_rows("rows.jsonl", [row, damaged(row, draw)])
        try:
            _, second = read(Corpus("rows.jsonl").sources, field)
        except ZooError as error:
            assert "rows.jsonl, line 2" in str(error)
        else:
            assert all(isinstance(message["content"], str) for message in second.messages + (second.rejected or []))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_setting_has_one_value_in_a_flag_and_in_a_saved_config(seed):
    draw = random.Random(seed)
    number = draw.choice([-1, 1]) * draw.random() * 10.0 ** draw.randint(-30, 30)
    cases = [(some_text(draw), str) for _ in range(10)] + [(number, float), (draw.getrandbits(60), int)]
    for value, kind in cases:
        Path("saved.yaml").write_text(dump_yaml({"data": {"field": value}}), encoding="utf-8")
        flag = f"--data.field={value}" if str(value).strip() not in ("", "null") else "--config=saved.yaml"
        for argv in (["--config=saved.yaml"], [flag]):
            assert convert(Settings(argv).last("data.field"), kind) == value
    assert convert(RawScalar(f"{number:e}"), float) == float(f"{number:e}")


@pytest.mark.parametrize("seed", SEEDS)
def test_any_config_is_read_or_refused_by_name(seed):
    draw = random.Random(seed)
    for _ in range(20):
        lines = [f"{'  ' * draw.randint(0, 2)}{draw.choice(['data', 'a.b', '-'])}: {some_text(draw)}" for _ in range(2)]
        Path("typed.yaml").write_text("\n".join(lines), encoding="utf-8")
        with suppress(ZooError):
            assert all(isinstance(setting.key, str) for setting in Settings(["--config=typed.yaml"]))


def sees_by_definition(is_token, document, n_prefix, window):
    """For one row, pair by pair."""
    length = len(is_token)
    position = [sum(is_token[j] and document[j] == document[i] for j in range(i)) for i in range(length)]
    visible = torch.zeros(length, length, dtype=torch.bool)
    for i, j in product(range(length), repeat=2):
        is_in_reach = (j <= i or position[j] < n_prefix) and abs(position[i] - position[j]) < (window or length)
        visible[i, j] = is_token[j] and document[i] == document[j] and is_in_reach
    return visible


@pytest.mark.parametrize("seed", range(60))
def test_attention_follows_the_definition_of_its_masks(seed):
    draw, length = random.Random(seed), random.Random(seed).randint(1, 14)
    torch.manual_seed(seed)
    is_token, document = torch.ones(2, length, dtype=torch.bool), torch.zeros(2, length, dtype=torch.long)
    masks = {}
    if seed % 3 == 1:
        masks["attention_mask"] = is_token = torch.rand(2, length) < 0.7
    if seed % 3 == 2:
        masks["documents"] = document = (torch.rand(2, length) < 0.3).cumsum(1)
    masks |= draw.choice([{}, {"causal": False}, {"prefix": torch.randint(length + 1, (2,))}])
    prefixes = masks.get("prefix", [length if "causal" in masks else 0] * 2)
    window, (q, k, v) = draw.choice([None, 1, 2, 5]), torch.randn(3, 2, 1, length, 4)

    context = zoo.Context.of(q[:, 0], **masks)
    mixed = zoo.attend(q, k, v, context, window=window)
    starts, ends = (x.expand(2, -1) for x in Mask(own_coords(context), own_coords(context), window).key_ranges())
    for row, tokens in enumerate(is_token):
        visible = sees_by_definition(tokens.tolist(), document[row].tolist(), prefixes[row], window)
        weights = (q[row, 0] @ k[row, 0].T / 2).masked_fill(~visible, -torch.inf).softmax(1)
        torch.testing.assert_close(mixed[row, 0, tokens], (weights @ v[row, 0])[tokens])
        in_range = (torch.arange(length) >= starts[row, :, None]) & (torch.arange(length) < ends[row, :, None])
        assert in_range[tokens][visible[tokens]].all()  # long inputs read only these keys
