import numpy as np
import pytest

from zoo.data.sampler import gather, shuffled, training_starts


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 1000])
def test_an_epoch_visits_every_window_once(size):
    for epoch in range(2):
        starts = training_starts(range(epoch * size, (epoch + 1) * size), size, 8, seed=0)
        assert sorted(starts) == list(range(0, 8 * size, 8))


def test_the_order_is_shuffled_by_seed_and_epoch():
    first, second = np.reshape(training_starts(range(2000), 1000, 1, seed=0), (2, -1))
    for other in (range(1000), second, training_starts(range(1000), 1000, 1, seed=1), np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1


def test_the_order_needs_no_index():
    assert 0 <= shuffled(5, 10**15, key=0) < 10**15


def test_gather():
    batch = gather(np.array([1, 2, 9, 3, 4, 5], "<u2"), [0, 4], 4, separator=9)
    assert batch.tokens.tolist() == [[1, 2, 9, 3], [4, 5, 0, 0]]
    assert batch.targets.tolist() == [[2, 9, 3, 4], [5, -100, -100, -100]]
    assert batch.documents.tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]]
