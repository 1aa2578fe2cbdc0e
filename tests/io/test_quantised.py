"""Weights in FP8 and MXFP4 open as the same model as the floats that they stand for."""

import json
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import zoo
from tests.io.cases import tiny_config
from tests.io.oracle import assert_same_logits, edit_config, open_export, save_random
from zoo import deferred
from zoo.deferred import in_memory
from zoo.io import weight_files, weights

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces then start in the middle of a block, and tiny weights are deferred."""
    monkeypatch.setattr(weights, "_PIECE", 100)
    monkeypatch.setattr(deferred, "LARGE", 200)


def publish(config, quantise, quantisation, **options):
    """Write `source` with the tensors that `quantise` gives for each weight, and `floats` with what they stand for.

    Scales lie in another shard than their weights, as some of DeepSeek's do.
    """
    save_random(config, "floats", **options)
    shutil.copytree("floats", "source", ignore=shutil.ignore_patterns("*.safetensors"))
    stored, floats = {}, {}
    for name, weight in load_file("floats/model.safetensors").items():
        tensors, floats[name] = quantise(name, weight.clone())
        stored |= tensors
    save_file(floats, "floats/model.safetensors")
    files = {name: f"{'scale' in name}.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, f"source/{file}")
    Path("source/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    edit_config("source", quantization_config=quantisation)


def by_transformers(values, scales):
    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def block_by_block(values, scales, rows=5, columns=7):
    """As in DeepSeek's kernel. transformers cannot do this: it takes the blocks to divide the matrix."""
    floats = values.float()
    for i, j in product(*map(range, scales.shape)):
        floats[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns] *= scales[i, j]
    return floats


def fp8(name, weight, grid, suffix="_scale_inv", oracle=by_transformers, scale_dtype=torch.float32):
    if "proj" not in name or weight.dim() < 2:
        return {name: weight}, weight
    values = (100 * weight).to(torch.float8_e4m3fn)
    scales = (0.002 + 0.02 * torch.rand(grid(weight.shape))).to(scale_dtype)
    unused = {name.replace(".weight", ".input_scale"): torch.tensor(3.0)} if suffix == "_scale" else {}
    return {name: values, name + suffix: scales} | unused, oracle(values, scales)


def mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    n_experts, d_in, d_out = weight.shape
    blocks = torch.randint(256, (n_experts, d_out, d_in // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, floats


def whole_blocks(shape):
    return (*shape[:-2], shape[-2] // 2, shape[-1] // 4)


def publish_fp8(name, block, *, options=None, **how):
    publish(tiny_config(name), partial(fp8, **how), FP8 | {"weight_block_size": block}, **options or {})


def publish_mxfp4():
    publish(tiny_config("gpt_oss", hidden_size=64, intermediate_size=96), mxfp4, {"quant_method": "mxfp4"})


STACKED = {"save_original_format": False}
FORMS = {
    "blocks": partial(publish_fp8, "qwen3_moe", [2, 4], grid=whole_blocks),
    "short last blocks": partial(
        publish_fp8, "deepseek_v3", [5, 7], grid=lambda s: (-(-s[0] // 5), -(-s[1] // 7)), oracle=block_by_block
    ),
    "powers of two": partial(publish_fp8, "qwen3", [2, 4], grid=whole_blocks, scale_dtype=torch.float8_e8m0fnu),
    "stacked blocks": partial(publish_fp8, "qwen3_moe", [2, 4], grid=whole_blocks, options=STACKED),
    "tensor": partial(publish_fp8, "llama", None, grid=lambda _: (), scale_dtype=torch.bfloat16),
    "tensor, as vLLM names it": partial(publish_fp8, "llama", None, grid=lambda _: (1,), suffix="_scale"),
    "stacked tensors": partial(publish_fp8, "qwen3_moe", None, grid=lambda s: (*s[:-2], 1, 1), options=STACKED),
    "mxfp4": publish_mxfp4,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_it_opens_as_its_floats_in_each_dtype_and_deferred(form):
    FORMS[form]()
    for dtype in ("float32", "bfloat16"):
        wanted = zoo.load("floats", dtype=dtype)[0].state_dict()
        torch.testing.assert_close(zoo.load("source", dtype=dtype)[0].state_dict(), wanted, rtol=0, atol=0)
    with zoo.defer_weights():
        net = zoo.load("source", dtype="bfloat16")[0]
    large = {name: weight for name, weight in net.named_parameters() if weight.numel() >= deferred.LARGE}
    for name, weight in large.items():
        assert torch.equal(in_memory(weight.detach()[1:3]), wanted[name][1:3]), name
        assert torch.equal(in_memory(weight), wanted[name]) and weight.memory.values is None, name
    assert large


def test_a_rank_reads_only_its_own_experts(monkeypatch):
    read, read_rows = [], weight_files.read_rows
    monkeypatch.setattr(weight_files, "read_rows", lambda *place: read.append(place[2:]) or read_rows(*place))
    publish_mxfp4()
    with zoo.defer_weights():
        experts = zoo.load("source")[0].blocks[0].mlp
    for projection in (experts.gate_proj, experts.up_proj, experts.down_proj):
        read.clear()
        in_memory(projection.weight.detach()[1:2])
        assert set(read) == {(1, 2)}


@pytest.mark.parametrize("form", ["blocks", "mxfp4"])
def test_an_export_is_not_quantised(form, zoo_command):
    FORMS[form]()
    zoo_command("export", "source", "out")
    assert "quant" not in Path("out/config.json").read_text()
    tokens = torch.randint(256, (1, 12))
    assert_same_logits(open_export()(tokens).logits, open_export("floats")(tokens).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "'compressed-tensors'"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "'awq'"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantization is not supported"),
        ({"quantization_config": FP8 | {"weight_block_size": [0, 4]}}, "two positive integers"),
        ({"quantization_config": FP8 | {"weight_block_size": [4, 2]}}, "scales of .* by weight_block_size"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "is quantised to torch.float8_e4m3fn"),
        ({"quantization_config": None}, "is quantised to torch.float8_e4m3fn"),
    ],
)
def test_another_scheme_or_a_config_that_does_not_fit_is_refused(changes, message):
    publish_fp8("llama", [2, 4], grid=whole_blocks)
    edit_config("source", **changes)
    with pytest.raises(ValueError, match=message):
        zoo.load("source")


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        ("powers of two", f"{DOWN}_scale_inv", None, f"{DOWN} is quantised"),
        ("powers of two", f"{DOWN}_scale_inv", lambda scales: scales.view(torch.uint8), f"scales of {DOWN}"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", None, "down_proj_blocks is quantised"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", lambda scales: scales[1:], "not in gpt-oss's MXFP4"),
    ],
)
def test_missing_or_unfit_scales_are_refused(form, name, change, message):
    FORMS[form]()
    scales = {key: value.clone() for key, value in load_file("source/True.safetensors").items()}
    removed = scales.pop(name)
    save_file(scales | ({name: change(removed)} if change else {}), "source/True.safetensors")
    with pytest.raises(ValueError, match=message):
        zoo.load("source")
