import cProfile
import pstats
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import zoo
from tests.data.tokenizer_kinds import write_chats
from tests.helpers import Crash, assert_identical, callback, metrics
from zoo.training import TextData


def opened(path, **options):
    data = TextData(path, **{"seq_len": 8} | options)
    data.fit_to(zoo.GPT(257, 8, 1, 1, 64))
    return data


def test_the_shares_hold_over_any_stretch():
    weights = {"a": 0.7, "b": 0.25, "c": 0.05}
    for name in weights:
        Path(f"{name}.txt").write_text(name * 500)
    data = opened([{"path": f"{name}.txt", "weight": weight} for name, weight in weights.items()])
    for first in (0, 10**12 + 3):
        drawn = data.training_batch(range(first, first + 200)).tokens[:, 0].tolist()
        for name, weight in weights.items():
            ahead = list(accumulate((token == ord(name)) - weight for token in drawn))
            assert max(ahead) - min(ahead) < 2
    assert "2.5 of a (70.0%), 0.893 of b (25.0%), 0.179 of c (5.0%)" in data.windows.epochs(200)


def test_each_corpus_goes_through_its_own_epochs_under_any_split_of_the_batch(corpus):
    Path("digits.txt").write_text("".join(f"{number:08}" for number in range(12)))
    data = opened([{"path": "digits.txt"}, {"path": corpus, "weight": 2}])
    whole = data.training_batch(range(30)).tokens
    assert torch.equal(whole, torch.cat([data.training_batch(range(at, at + 5)).tokens for at in range(0, 30, 5)]))
    assert sorted(int(bytes(row)) for row in whole.tolist() if bytes(row).isdigit()) == list(range(10))
    data.seed = 1
    assert not torch.equal(whole, data.training_batch(range(30)).tokens)


@pytest.mark.slow
def test_a_run_on_text_and_conversations(fit, zoo_command):
    mixture = f"[{{path: corpus.txt, weight: 3}}, {{path: {write_chats()}, name: talk}}]"
    flags = ["--data.path", mixture, "--model.net.context_length=48", "--trainer.max_steps=6"]
    assert "Epochs in this run" in fit("whole", *flags)
    last = metrics("whole")[-1]
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss_corpus"] + 0.25 * last["val_loss_talk"])
    assert f"val_loss {last['val_loss_talk']:.4f}" in zoo_command("validate", "whole", "--data.path=chats.jsonl")
    assert f"val_loss_corpus {last['val_loss_corpus']:.4f}" in zoo_command("validate", "whole")

    fit("cut", *flags, *callback(Crash.__name__, after=5), status=1)
    assert "Resuming at step 4" in fit("cut", *flags)
    assert_identical("whole", "cut")
    assert "already finished" in zoo_command("fit", "--config=whole/config.yaml")
    assert "its shares" in fit("whole", *flags, "--data.path", mixture.replace("3", "4"), status=1)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([], "empty list"),
        ([{"weight": 1}], "Write each corpus as"),
        ([{"path": "a", "wieght": 1}], "Did you mean weight"),
        ([{"path": "a", "weight": 0}], "weight of a"),
        ([{"path": "a", "weight": "much"}], "weight of a"),
        (["x/a.txt", "y/a.txt"], "a name of its own"),
    ],
)
def test_a_bad_mixture(listed, message):
    with pytest.raises(ValueError, match=message):
        TextData(listed)


def test_the_order_is_that_in_which_windows_fall_due():
    weights = [3, 0.5, 1, 1, 7, 0.25]
    for number in range(len(weights)):
        Path(f"{number}.txt").write_text(str(number) * 200)
    data = opened([{"path": f"{number}.txt", "weight": weight} for number, weight in enumerate(weights)])
    due = sorted((Fraction(2 * i + 1) / Fraction(weight), n) for n, weight in enumerate(weights) for i in range(300))
    for first in (0, 1, 77):
        drawn = data.training_batch(range(first, 300)).tokens[:, 0].tolist()
        assert drawn == [ord(str(number)) for _, number in due[first:300]]


def test_the_work_for_a_batch_grows_about_as_the_number_of_corpora():
    def calls(n_corpora):
        for number in range(n_corpora):
            Path(f"{number}.txt").write_text(f"text number {number} " * 9)
        data = opened([{"path": f"{number}.txt", "weight": 1 + number % 7} for number in range(n_corpora)])
        with cProfile.Profile() as profile:
            data.training_batch(range(1000, 1016))
        return pstats.Stats(profile).total_calls

    assert calls(100) < 10 * calls(10)
