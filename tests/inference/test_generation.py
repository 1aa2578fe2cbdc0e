import math

import pytest
import torch

import zoo
from tests.helpers import sharpen
from zoo.data.tokenizers import ByteTokenizer
from zoo.inference.sampling import Sampler
from zoo.inference.text import stream


@pytest.fixture
def net():
    return sharpen(zoo.GPT(40, 16, 2, 2, 12, tie_head=False))


class Reciter(zoo.Decoder):
    """A decoder with the least that the role asks for. It recites a script, whatever the prompt."""

    context_length = 100

    def __init__(self, script):
        super().__init__()
        self.script, self.weight = iter(script), torch.nn.Parameter(torch.zeros(()))

    def forward(self, tokens, targets=None):
        return 100.0 * torch.nn.functional.one_hot(torch.tensor([[next(self.script)]]), 257)


@pytest.mark.parametrize("options", [{"temperature": 0.0}, {"seed": 3}, {"seed": 3, "top_k": 5, "top_p": 0.9}])
def test_a_batch_gives_each_prompt_what_it_gets_alone(net, options):
    prompts = [[1], list(range(2, 9)), list(range(30)), [5, 4, 3]]
    for batch in (prompts, prompts[:2]):
        alone = [zoo.generate(net, [prompt], 20, **options)[0] for prompt in batch]
        assert zoo.generate(net, batch, 20, **options) == alone


def test_seeds(net):
    assert zoo.generate(net, [[1]], seed=1) == zoo.generate(net, [[1]], seed=1) != zoo.generate(net, [[1]], seed=2)
    first, second = zoo.generate(net, [[1], [1]])
    assert first != second


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "wanted"),
    [
        (1.0, None, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1.0, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1.0, 2, 1.0, [0, 4 / 7, 0, 3 / 7]),
        (1.0, None, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1e-300, 10**9, 1.0, [0, 1, 0, 0]),
        (1e300, None, 1.0, [0.25] * 4),
        (1e300, 1, 1.0, [0, 1, 0, 0]),
        (1.0, None, 1e-300, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(temperature, top_k, top_p, wanted):
    sampler, logits = Sampler(temperature, top_k, top_p, 0), torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    shares = torch.tensor([sampler(logits) for _ in range(3000)]).bincount(minlength=4) / 3000
    assert shares.tolist() == pytest.approx(wanted, abs=0.03)
    assert [share == 0 for share in shares] == [share == 0 for share in wanted]


def test_end_of_text_ends_only_its_own_row(net):
    free = zoo.generate(net, [[1], [2, 3]], 20, seed=0)
    end = free[0][5]
    wanted = [row[: row.index(end)] if end in row else row for row in free]
    assert zoo.generate(net, [[1], [2, 3]], 20, seed=0, end_of_text=end) == wanted


def test_padding_rows_are_never_sampled(net):
    net.used_vocab_size = 30
    assert max(zoo.generate(net, [[1]], 300, temperature=100.0)[0]) == 29


def test_the_model_is_left_as_it_was():
    net = zoo.GPT(40, 16, 2, 2, 12, dropout=0.9)
    assert zoo.generate(net, [[1]], 9, 0.0) == zoo.generate(net, [[1]], 9, 0.0)
    assert net.training and not torch.is_inference_mode_enabled()
    assert zoo.generate(net, [], 9) == [] and zoo.generate(net, [[1]], 0) == [[]]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"max_new_tokens": -1},
        {"stride": 0},
        {"stride": 13},
        {"prompts": [1, 2]},
    ],
)
def test_invalid_settings_are_refused(net, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        zoo.generate(net, **{"prompts": [[1]]} | options)


def test_an_id_outside_the_vocabulary_is_refused(net):
    with pytest.raises(ValueError, match="less than 40, but is 40"):
        zoo.generate(net, [[40]])


def test_streaming_never_splits_a_character():
    pieces = list(stream(Reciter([*"aé€🙂b".encode(), 256, 99]), ByteTokenizer(), "€€€"))
    assert pieces == ["a", "é", "€", "🙂", "b"]


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [("END", "ab EN "), (["c", "N E"], "ab E"), ("cde", "ab EN ENDcd"), ("a", "")],
)
def test_stop_strings(stop, wanted):
    assert "".join(stream(Reciter([*b"ab EN ENDcd", 256]), ByteTokenizer(), "", stop=stop)) == wanted


@pytest.mark.parametrize("stride", [1, 5, 12])
def test_past_the_context_a_stride_drops_that_many_tokens_at_once(net, stride):
    prompts, lengths = [[1, 2, 3], list(range(30))], []
    for prompt, new in zip(prompts, zoo.generate(net, prompts, 30, 0.0, stride=stride), strict=True):
        text = list(prompt)
        for token in new:
            while len(text) > 12:
                del text[:stride]
            assert token == net(torch.tensor([text]))[0, -1].argmax()
            text.append(token)
    net.register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    zoo.generate(net, [list(range(13))], 60, stride=stride)
    assert sum(lengths) == 60 // stride * 12  # a whole context for each stride
