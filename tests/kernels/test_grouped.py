"""The grouped product against one product for each row."""

import pytest
import torch
import torch.nn.functional as F

import zoo
from zoo.kernels import grouped
from zoo.kernels.grouped import grouped_linear, looped_linear

SIZES = [[0, 9, 0, 30, 1, 0], [40, 0], [3, 5, 16]]


def inputs(sizes, width=16, **kind):
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x, weight = torch.randn(sum(sizes), width, **kind), torch.randn(len(sizes), 24, width, **kind)
    ends = torch.tensor(sizes).cumsum(0).to(x.device, torch.int32)
    return x.requires_grad_(), weight.requires_grad_(), ends, groups


def assert_right(y, x, weight, groups, tolerance):
    wanted, upstream = torch.einsum("ri,roi->ro", x.float(), weight.float()[groups]), torch.randn_like(y)
    got = [y, *torch.autograd.grad(y, [x, weight], upstream)]
    for ours, theirs in zip(got, [wanted, *torch.autograd.grad(wanted, [x, weight], upstream.float())], strict=True):
        assert (ours.float() - theirs.float()).abs().max() <= tolerance * theirs.abs().max()


@pytest.fixture
def grouped_calls(monkeypatch):
    """The dtypes with which torch's grouped product is called."""
    calls, original = [], F.grouped_mm
    monkeypatch.setattr(grouped, "FAST_CPU", False)
    monkeypatch.setattr(
        F, "grouped_mm", lambda x, *args, **kwargs: calls.append(x.dtype) or original(x, *args, **kwargs)
    )
    return calls


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("width", [16, 7])
def test_both_paths_equal_the_definition(sizes, width, grouped_calls):
    x, weight, ends, groups = inputs(sizes, width)
    for product in (grouped_linear, looped_linear):
        assert_right(product(x, weight, ends), x, weight, groups, 1e-6)
    assert len(grouped_calls) == (width == 16)
    wanted = looped_linear(x, weight, ends)
    with torch.no_grad():
        torch.testing.assert_close(looped_linear(x, weight, ends), wanted)


@pytest.mark.parametrize("sizes", SIZES)
def test_the_path_of_cuda_under_autocast(sizes, grouped_calls, monkeypatch):
    monkeypatch.setattr(grouped, "_suits_grouped_mm", lambda *_: True)
    x, weight, ends, groups = inputs(sizes)
    with torch.autocast("cpu", torch.bfloat16):
        y = grouped_linear(x, weight, ends)
    assert grouped_calls == [torch.bfloat16]
    assert_right(y, x, weight, groups, 2e-2)


def test_the_path_of_cuda_never_reads_a_value(monkeypatch):
    """Fake tensors hold no values, so any read by the host raises, in either pass."""
    monkeypatch.setattr(grouped, "_suits_grouped_mm", lambda *_: True)
    for router in (zoo.SoftmaxRouter, zoo.SigmoidRouter):
        experts = zoo.MixtureOfExperts(16, 32, router=router, bias=True).bfloat16()
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), zoo.collect() as terms:
            x = torch.randn(2, 9, 16, dtype=torch.bfloat16, requires_grad=True)
            loss = experts(x).sum() + sum(terms.losses.values())
            assert torch.autograd.grad(loss, [x, *experts.parameters()])[0].shape == x.shape


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_equals_the_definition_on_cuda(sizes, dtype):
    x, weight, ends, groups = inputs(sizes, device="cuda", dtype=dtype)
    assert_right(grouped_linear(x, weight, ends), x, weight, groups, 2e-2)


@pytest.mark.gpu
def test_experts_never_make_the_host_wait():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch's grouped product is one kernel only from Hopper on")
    experts, x = zoo.MixtureOfExperts(64, 128).cuda(), torch.randn(2, 32, 64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16), zoo.collect() as terms:
            loss = experts(x).sum() + terms.losses["balance_loss"]
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
