from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import zoo
from benchmarks import gpu_session
from tests.helpers import assert_same_curve, losses
from zoo.components import head
from zoo.training import LanguageModel, TextData
from zoo.training import fit as fit_in_python


@pytest.mark.slow
def test_the_whole_model_and_muon_compile_once_with_no_break(fit, monkeypatch):
    backend, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda call, **options: real(call, backend=backend, fullgraph=True, **options)
    )
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 64 * 257)
    torch.compiler.reset()
    flags = ["--model.net.positions=RotaryPositions", "--trainer.limit_val_batches=0", "--trainer.max_steps=6"]
    fit("plain", *flags)
    fit("compiled", *flags, "--model.compile=model")
    assert backend.frame_count == 1 + 4  # the model, and each of the blocks' shapes of matrix
    assert_same_curve("plain", "compiled", tolerance=2e-3)  # Muon may iterate in bf16


@pytest.mark.parametrize("cap", [None, 5.0])
def test_a_compiled_loss_keeps_no_logits(monkeypatch, cap):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 16 * 500)
    torch.compiler.reset()
    net, tokens, sizes = zoo.GPT(500, 4, 1, 1, 64, logit_cap=cap), torch.randint(500, (1, 64)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        loss = torch.compile(net, backend="aot_eager", fullgraph=True)(tokens, tokens)
    assert sum(size for size in sizes if size >= 16 * 500) == 0
    results = [(one, torch.autograd.grad(one, list(net.parameters()))) for one in (loss, net(tokens, tokens))]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", [zoo.LayerNorm, zoo.RMSNorm])
def test_a_bf16_stream(corpus, norm, recwarn):
    def run(lowered):
        torch.manual_seed(0)
        net, dtypes = zoo.GPT(257, 16, 2, 2, 8, norm=norm), set()
        net.blocks[0].register_forward_hook(lambda module, args, y: dtypes.add(y.dtype))
        model = LanguageModel(net, bf16_stream=lowered)
        folder = fit_in_python(model, TextData(corpus), max_steps=4, accelerator="cpu", precision="bf16-mixed")
        return dtypes, losses(folder)[-1]

    (plain_dtypes, plain), (dtypes, lowered) = run(False), run(True)
    assert (plain_dtypes, dtypes) == ({torch.float32}, {torch.bfloat16}) and lowered == pytest.approx(plain, abs=0.02)
    assert not [warning for warning in recwarn if "dtype" in str(warning.message)]


def test_a_gpu_session_keeps_what_each_job_printed(tmp_path):
    Path("slow.py").write_text("import time\nprint('begun')\ntime.sleep(600)")
    assert not gpu_session.run_all(tmp_path, {"slow": (3, "slow.py"), "quick": (60, "-c print(7)")})
    assert [Path(f"{name}.txt").read_text() for name in ("slow", "quick")] == ["begun\n", "7\n"]
