"""A deferred model has the weights of an ordinary one, and holds none of them."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import zoo
from tests.helpers import ROOT, sharpen
from zoo import deferred
from zoo.cli.architecture import describe_net, with_vocabulary
from zoo.cli.settings import Settings
from zoo.data.tokenizers import ByteTokenizer
from zoo.deferred import Deferred, in_memory
from zoo.io.export import export
from zoo.models.build import build

PRESETS = sorted(path.name for path in (ROOT / "configs").glob("tiny_*.yaml"))


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(deferred, "LARGE", 600)


def both_ways(make):
    """An ordinary and a deferred result from one seed. The generator must end up in the same state."""
    torch.manual_seed(3)
    plain, state = make(), torch.get_rng_state()
    torch.manual_seed(3)
    with zoo.defer_weights():
        lazy = make()
    assert torch.equal(state, torch.get_rng_state())
    return plain, lazy


def assert_same_weights(plain, lazy):
    made = {name: in_memory(tensor) for name, tensor in lazy.state_dict().items()}
    torch.testing.assert_close(made, plain.state_dict(), rtol=0, atol=0)


def assert_holds_nothing(net):
    large = [weight for weight in net.parameters() if weight.numel() >= deferred.LARGE]
    assert large and all(isinstance(weight, Deferred) and weight.memory.values is None for weight in large)


def preset(name, **options):
    description = with_vocabulary(describe_net(Settings(["--config", name])), 257)
    description["init_args"] |= options
    return description


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_the_weights_of_its_seed_and_loads_and_exports_without_holding_them(name):
    plain, lazy = both_ways(partial(build, preset(name)))
    assert_same_weights(plain, lazy)
    assert_holds_nothing(lazy)
    if name == "tiny_qwen2.yaml":  # which needs its own tokenizer
        return
    export(sharpen(plain), ByteTokenizer(), "first")
    (plain, _), (lazy, tokenizer) = both_ways(partial(zoo.load, "first"))
    assert_same_weights(plain, lazy)
    assert not any(getattr(weight, "is_drawn", False) for weight in lazy.parameters())
    export(lazy, tokenizer, "second")
    assert_holds_nothing(lazy)
    assert_same_weights(plain, zoo.load("second")[0])


@pytest.mark.parametrize("init", ["gpt2", "zero", "torch"])
@pytest.mark.parametrize("tie_head", [True, False])
def test_each_init(init, tie_head):
    plain, lazy = both_ways(lambda: zoo.NGramGPT(257, 32, 2, 2, 32, init=init, tie_head=tie_head))
    assert_same_weights(plain, lazy)
    assert_holds_nothing(lazy)
    tokens = torch.randint(257, (2, 8))
    torch.testing.assert_close(lazy(tokens), plain(tokens))
    assert (lazy.head.weight is lazy.embedding.weight) == tie_head


def own_generator(weight):
    return weight.normal_(generator=torch.Generator().manual_seed(1))


def through_numpy(weight):
    weight.detach().numpy()[3] = 7


def later_change_of_the_source(weight):
    source = torch.randn(40, 30)
    weight.copy_(source)
    source.zero_()


def reassigned(weight):
    weight.data = torch.randn(30, 40) * 0.1 + 1


EDITS = {  # whether each can be recorded
    nn.init.xavier_normal_: True,
    nn.init.trunc_normal_: None,
    nn.init.orthogonal_: False,
    nn.init.eye_: False,
    own_generator: True,
    through_numpy: False,
    later_change_of_the_source: True,
    reassigned: True,
    lambda weight: weight.data[::2, 5:].uniform_(): True,
    lambda weight: weight.T[3].fill_(2.0): True,
    lambda weight: weight.div_(weight.norm(dim=1, keepdim=True)): True,
    lambda weight: weight.add_(weight.flip(0)): False,
    lambda weight: weight.mul_(weight): True,
    lambda weight: weight.copy_(torch.empty_like(weight.T).normal_().T): False,
    lambda weight: weight.copy_(torch.view_as_complex(torch.randn(40, 30, 2)).abs()): False,
    lambda weight: weight.copy_(torch.view_as_real(torch.randn(40, 30, dtype=torch.complex64))[..., 1]): False,
    lambda weight: [piece.normal_(std=n + 1) for n, piece in enumerate(weight.chunk(3))]: True,
    lambda weight: weight.copy_(torch.randn(30, 40).t_()): True,
    lambda weight: weight.copy_(torch.arange(30.0)): True,
    lambda weight: weight.cumsum_(0)[7:].zero_(): True,
    lambda weight: weight.__setitem__(torch.tensor([1, 4]), 5.0): True,
    lambda weight: torch._foreach_mul_([weight], 2): False,
    lambda weight: torch.add(torch.ones(40, 30), 1, out=weight.data): False,
}


@pytest.mark.parametrize(("edit", "is_recorded"), EDITS.items())
def test_whatever_a_constructor_does(edit, is_recorded):
    def make():
        part = nn.Linear(30, 40)
        part.register_buffer("table", torch.rand(50, 50))
        with torch.no_grad():
            edit(part.weight)
        return part

    plain, lazy = both_ways(make)
    assert_same_weights(plain, lazy)
    assert torch.equal(in_memory(lazy.weight[9:12]), plain.weight[9:12])
    if is_recorded:
        assert_holds_nothing(lazy)


def given_data():
    part = nn.Linear(1, 1)
    part.weight.data = torch.randn(40, 30)
    return part


def lazy_layer():
    part = nn.LazyLinear(40)
    part(torch.ones(30))
    return part


PARTS = [given_data, lazy_layer, lambda: nn.Linear(30, 40).share_memory()]
PARTS += [
    lambda name=name: getattr(nn.utils.parametrizations, name)(nn.Linear(30, 40))
    for name in ("spectral_norm", "orthogonal")
]


@pytest.mark.parametrize("make", PARTS)
def test_what_passes_by_the_dispatcher(make):
    assert_same_weights(*both_ways(make))


def test_a_copy_a_cast_and_a_saved_file():
    plain, lazy = both_ways(lambda: zoo.GPT(257, 32, 2, 1, 32))
    twin = copy.deepcopy(lazy).to(torch.bfloat16)
    assert_holds_nothing(twin)
    assert_same_weights(copy.deepcopy(plain).to(torch.bfloat16), twin)
    assert_same_weights(plain, lazy)
    torch.save(lazy.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), plain.state_dict())
    with torch.inference_mode():
        torch.testing.assert_close(lazy(torch.arange(9)[None]), plain(torch.arange(9)[None]))


def test_what_is_no_weight_is_made_only_once():
    with zoo.defer_weights():
        data = torch.randn(100, 100)
    assert data.memory.values is None
    first = data[3].sum()
    assert type(data[3]) is torch.Tensor and data[3].sum() == first


def test_it_trains_as_an_ordinary_model_under_any_other_strategy(corpus):
    from zoo.training import LanguageModel, TextData, fit

    for name, net in zip(("plain", "lazy"), both_ways(lambda: zoo.GPT(257, 32, 2, 2, 16)), strict=True):
        fit(LanguageModel(net), TextData(corpus), max_steps=2, accelerator="cpu", default_root_dir=name)
    assert not deferred.has_deferred_weights(net)
    assert_same_weights(zoo.load("plain")[0], net)
