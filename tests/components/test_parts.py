import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import sharpen
from zoo.components import head


def test_attend_equals_attention_written_out():
    q, k, v = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 8)
    got = zoo.attend(q, k, v, zoo.Context.of(torch.zeros(2, 9)), window=3)
    for head_index in range(4):
        for place in range(9):
            seen = slice(max(0, place - 2), place + 1)
            scores = k[:, head_index // 2, seen] @ q[:, head_index, place, :, None] / 8**0.5
            wanted = (scores.softmax(1) * v[:, head_index // 2, seen]).sum(1)
            torch.testing.assert_close(got[:, head_index, place], wanted)


@pytest.mark.parametrize("gain", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cls", [zoo.LayerNorm, zoo.RMSNorm])
def test_norms_equal_their_formula(cls, gain, bias):
    norm, x = sharpen(cls(8, gain=gain, bias=bias)), torch.randn(2, 3, 8, requires_grad=True)
    centred = x - x.mean(-1, keepdim=True) if cls is zoo.LayerNorm else x
    wanted = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    wanted = wanted * (norm.weight if gain else 1) + (norm.bias if bias else 0)
    assert len(list(norm.parameters())) == gain + bias
    direction, inputs = torch.randn_like(x), [x, *norm.parameters()]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, direction)) for y in (norm(x), wanted)))


def test_rotary_is_right_in_bf16_at_position_8000():
    q = torch.randn(1, 2, 1, 64).bfloat16()
    got, _ = zoo.RotaryPositions(128, 8192).bfloat16().rotate(q, q, zoo.Context(torch.tensor([[8001]])))
    angles = 8001 * 10_000 ** -(torch.arange(32, dtype=torch.float64) / 32)
    wanted = torch.complex(*q.double().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    torch.testing.assert_close(got.double(), torch.cat([wanted.real, wanted.imag], -1), rtol=0, atol=0.04)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_chunked_loss_equals_the_plain_one(monkeypatch, mixed):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 7 * 50)
    layer, x, targets = head.Head(16, 50), torch.randn(3, 10, 16, requires_grad=True), torch.randint(50, (3, 10))
    targets[0] = -100
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        chunked, plain = layer(x, targets), F.cross_entropy(layer(x).float().flatten(0, 1), targets.flatten())
        with torch.no_grad():
            torch.testing.assert_close(layer(x, targets), chunked)
    results = [(loss, torch.autograd.grad(3 * loss, [x, layer.weight])) for loss in (chunked, plain)]
    torch.testing.assert_close(*results, **({"rtol": 0.02, "atol": 0.005} if mixed else {}))


def test_the_chunked_loss_keeps_no_logits(monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 8 * 500)
    layer, sizes = head.Head(4, 500), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        layer(torch.randn(1, 64, 4), torch.randint(500, (1, 64)))
    assert max(sizes) <= 8 * 500


def test_a_cache_refuses_what_does_not_fit():
    net, cache = zoo.GPT(10, 8, 2, 1, 16), zoo.KVCache(4)
    net(torch.zeros(2, 3, dtype=torch.int64), cache=cache)
    with pytest.raises(ValueError, match=r"5 tokens .* 4"):
        net(torch.zeros(2, 2, dtype=torch.int64), cache=cache)
    with pytest.raises(ValueError, match=r"2 rows.* 1"):
        net(torch.zeros(1, 1, dtype=torch.int64), cache=cache)
