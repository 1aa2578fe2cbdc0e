"""The chunked recurrences against their definitions, gradients included."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from zoo.kernels import chunks
from zoo.kernels.channel_delta_rule import channel_delta_rule
from zoo.kernels.delta_rule import delta_rule, recurrent_delta_rule
from zoo.kernels.scan import recurrent_scan, scan

DECAYS = {
    "none": torch.zeros,
    "mild": lambda *shape: -0.1 * torch.rand(shape),
    "strong": lambda *shape: -30 * torch.rand(shape),
    "sudden": lambda *shape: torch.where(torch.rand(shape) < 0.1, -1e4, -0.01),  # a long memory right after a wipe
}


def delta_inputs(length, decay):
    q, k = F.normalize(torch.randn(2, 2, length, 3, 8), dim=-1)
    beta = (3 * torch.rand(2, length, 3) - 0.5).clamp(0, 2)  # often at either end
    return [torch.randn(2, 3, 8, 5), q, k, torch.randn(2, length, 3, 5), DECAYS[decay](2, length, 3), beta]


def channel_inputs(length, decay):
    """The first channel never decays, whatever the others do."""
    inputs = delta_inputs(length, decay)
    inputs[4] = F.pad(DECAYS[decay](2, length, 3, 7), (1, 0))
    return inputs


def scan_inputs(length, decay):
    b, c = torch.randn(2, 2, length, 2, 8)
    return [torch.randn(2, 6, 5, 8), torch.randn(2, length, 6, 5), b, c, DECAYS[decay](2, length, 6)]


KERNELS = pytest.mark.parametrize(
    ("chunked", "plain", "make"),
    [
        (delta_rule, recurrent_delta_rule, delta_inputs),
        (channel_delta_rule, recurrent_delta_rule, channel_inputs),
        (scan, recurrent_scan, scan_inputs),
    ],
    ids=["delta_rule", "channel_delta_rule", "scan"],
)


def results(kernel, inputs, dtype, device="cpu"):
    """The output, the last state, and the gradient of every input."""
    inputs = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    outputs, generator = kernel(*inputs), torch.Generator().manual_seed(0)
    upstream = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return [x.double().cpu() for x in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))]


def assert_near(got, wanted, tolerance):
    for ours, theirs in zip(got, wanted, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(theirs.abs().max().item(), 1))


@KERNELS
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("length", [1, 2, 37, 64, 65, 150])
def test_chunks_equal_steps(chunked, plain, make, decay, length):
    inputs = make(length, decay)
    wanted = results(plain, inputs, torch.float64)
    assert_near(results(chunked, inputs, torch.float64), wanted, 1e-11)
    assert_near(results(chunked, inputs, torch.float32), wanted, 1e-4)


@KERNELS
def test_the_state_passes_between_spans(chunked, plain, make, monkeypatch):
    monkeypatch.setattr(chunks, "_SPAN", 64)
    inputs = make(129, "mild")
    assert_near(results(chunked, inputs, torch.float64), results(plain, inputs, torch.float64), 1e-11)


def document_starts(length):
    """Documents of one token, some that start or end with a chunk, and one that spans a whole chunk."""
    starts = torch.zeros(2, 200, dtype=torch.bool)
    starts[0, [0, 1, 2, 30, 63, 64, 100, 128, 199]] = starts[1, [5, 140]] = True
    return starts[:, :length]


@KERNELS
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("length", [1, 37, 200])
def test_a_start_wipes_the_state(chunked, plain, make, decay, length):
    inputs, starts = make(length, decay), document_starts(length)

    def token_by_token(state, *inputs):
        outputs = []
        for t in range(length):
            y, state = plain(state * ~starts[:, t, None, None, None], *(x[:, t : t + 1] for x in inputs))
            outputs.append(y)
        return torch.cat(outputs, 1), state

    wanted = results(token_by_token, inputs, torch.float64)
    assert_near(results(partial(chunked, starts=starts), inputs, torch.float64), wanted, 1e-11)
    assert_near(results(partial(chunked, starts=starts), inputs, torch.float32), wanted, 1e-4)


@KERNELS
def test_not_even_a_rounding_error_passes_between_documents(chunked, plain, make):
    def one_document(inputs):
        y = chunked(*(x.requires_grad_() for x in inputs), starts=document_starts(200))[0][0, 30:63]
        return y, torch.autograd.grad(y.square().sum(), inputs[1:])

    inputs, others = make(200, "mild"), make(200, "strong")
    for own, other in zip(inputs[1:], others[1:], strict=True):
        other[0, 30:63] = own[0, 30:63]
    y, gradients = one_document(inputs)
    assert torch.equal(y, one_document(others)[0])
    assert not any(gradient[0, :30].any() or gradient[0, 63:].any() for gradient in gradients)


@pytest.mark.parametrize(("chunked", "make"), [(delta_rule, delta_inputs), (channel_delta_rule, channel_inputs)])
def test_one_key_reflected_again_and_again_stays_exact(chunked, make):
    """The hardest triangular system, and the one that tracking parity needs."""
    inputs = make(200, "none")
    inputs[2], inputs[5] = inputs[2][:, :1].expand(-1, 200, -1, -1), torch.full((2, 200, 3), 2.0)
    assert_near(results(chunked, inputs, torch.float32), results(recurrent_delta_rule, inputs, torch.float64), 2e-4)


@pytest.mark.parametrize("strongest", [-1.5, -20, -100, -1e30, -math.inf])
def test_channels_may_decay_at_any_rate(strongest):
    """In the second row, all of a head's channels decay so."""
    inputs = channel_inputs(150, "mild")
    inputs[4][0].masked_fill_(torch.rand(150, 3, 8) < 0.3, strongest)
    inputs[4][1, :, 0] = strongest
    wanted = results(recurrent_delta_rule, inputs, torch.float64)
    assert_near(results(channel_delta_rule, inputs, torch.float32), wanted, 1e-5)


@pytest.mark.slow
def test_an_export_of_the_channels_rule_takes_any_length():
    class Kernel(torch.nn.Module):
        def forward(self, state, inputs, starts):
            return channel_delta_rule(state, *inputs, starts=starts)

    def example(length):
        state, *inputs = channel_inputs(length, "sudden")
        return state, inputs, document_starts(length).contiguous()

    length = {1: torch.export.Dim("length", max=200)}
    exported = torch.export.export(Kernel(), example(9), dynamic_shapes=(None, [length] * 5, length)).module()
    for arguments in (example(3), example(150)):
        assert_near(exported(*arguments), Kernel()(*arguments), 1e-4)


@KERNELS
@pytest.mark.parametrize("length", [1, 70])
def test_autocast_changes_nothing(chunked, plain, make, length):
    inputs = make(length, "mild")
    with torch.autocast("cpu", torch.bfloat16):
        got = chunked(*inputs)
    torch.testing.assert_close(got, chunked(*inputs), rtol=0, atol=0)


@KERNELS
@pytest.mark.slow
def test_the_compiler_traces_both_passes(chunked, plain, make):
    inputs = make(70, "mild")
    compiled = torch.compile(chunked, fullgraph=True, backend="aot_eager")
    assert_near(results(compiled, inputs, torch.float32), results(plain, inputs, torch.float64), 1e-4)
    packed = [partial(kernel, starts=document_starts(70)) for kernel in (compiled, chunked)]
    assert_near(results(packed[0], inputs, torch.float32), results(packed[1], inputs, torch.float64), 1e-4)


@KERNELS
def test_the_work_is_linear_in_the_length(chunked, plain, make):
    def flops(length):
        with FlopCounterMode(display=False) as counter:
            results(chunked, make(length, "mild"), torch.float32)
        return counter.get_total_flops()

    assert flops(512) == 4 * flops(128) > 0


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("decay", DECAYS)
def test_chunks_equal_steps_on_cuda(chunked, plain, make, decay):
    inputs = make(150, decay)
    assert_near(results(chunked, inputs, torch.float32, "cuda"), results(plain, inputs, torch.float64), 1e-4)
