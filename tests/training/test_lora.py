"""LoRA runs, from their base to their export."""

import errno
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import zoo
from tests.helpers import ROOT, assert_identical, assert_same_curve, callback, finish, metrics, saved, sharpen
from tests.training.test_distributed import DDP, FSDP2, launch
from zoo import training
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import ZooError
from zoo.io.export import export
from zoo.kernels.int8 import dequantise
from zoo.models.lora import is_of_adapter
from zoo.training import LanguageModel, TextData

LORA = ["--model.pretrained=base", "--model.lora.rank=2"]
TOKENS = torch.arange(97, 109)[None]
QUIET = {"enable_progress_bar": False, "accelerator": "cpu", "precision": "32-true"}


@pytest.fixture
def base(fit):
    fit("base", "--trainer.max_steps=2")


def assert_opens_as_trained(folder, net, tolerance=1e-5):
    torch.testing.assert_close(zoo.load(folder)[0](TOKENS), net.eval()(TOKENS).float(), rtol=0, atol=tolerance)


def tune(net, folder="run", **lora):
    model = LanguageModel(net, lora={"rank": 2, **lora}, lr=0.03, warmup_steps=0)
    training.fit(model, TextData("corpus.txt", global_batch_size=4), max_steps=3, default_root_dir=folder, **QUIET)
    return model.net


@pytest.mark.slow
def test_a_run_holds_adapters_alone_and_every_command_opens_it(base, fit, zoo_command):
    assert "LoRA trains 1,024 parameters" in fit("run", *LORA, "--model.lr=0.02")
    stored, scores = saved("run"), [row["val_loss"] for row in metrics("run") if "val_loss" in row]
    assert len(stored["state_dict"]) == 16 and all(map(is_of_adapter, stored["state_dict"]))
    trained = [name for group in stored["optimizer_states"][0]["param_groups"] for name in group["param_names"]]
    assert {f"net.{name}" for name in trained} == stored["state_dict"].keys()
    assert scores[-1] < scores[0]
    assert f"val_loss {scores[-1]:.4f}"[:-1] in zoo_command("validate", "run")
    zoo_command("export", "run", "out")
    model = LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert_opens_as_trained("run", model.net)
    assert_opens_as_trained("out", model.net)
    assert not torch.allclose(zoo.load("base")[0](TOKENS), model.net(TOKENS), atol=1e-2)


@pytest.mark.slow
def test_it_resumes_exactly(base, fit, zoo_command):
    flags = [*LORA, "--model.lora.dropout=0.2", "--model.lora.targets=attn", "--model.net.dropout=0.1"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=3), status=143)
    zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", *callback("Signal", after=2), status=143)
    zoo_command("fit", "--config=run/config.yaml", "--trainer.callbacks=null")
    assert_identical("whole", "run")
    assert len(saved("run")["state_dict"]) == 8
    assert "model.lora.rank: 2 there, 4 here" in fit("run", *flags, "--model.lora.rank=4", status=1)


@pytest.mark.slow
def test_ddp_and_fsdp2_equal_one_process(base, fit):
    fit("whole", *LORA)
    finish(launch("run", *LORA, *DDP, *callback("Signal", after=5)), 143)
    finish(launch("run", *LORA, *FSDP2))
    assert_same_curve("whole", "run")
    torch.testing.assert_close(saved("run")["state_dict"], saved("whole")["state_dict"], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_run_outlives_its_base(base, fit, zoo_command):
    fit("whole", *LORA)
    fit("run", *LORA, *callback("Signal", after=3), status=143)
    [kept] = Path("run/base").iterdir()
    assert kept.samefile("base/checkpoints/last.ckpt")
    before = zoo.load("run")[0]
    fit("base", "--trainer.max_steps=4")
    assert_opens_as_trained("run", before, tolerance=0)
    shutil.rmtree("base")
    zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt")
    assert_identical("whole", "run")
    Path("run").rename("moved")
    assert_opens_as_trained("moved", zoo.load("whole")[0], tolerance=0)


@pytest.mark.slow
def test_its_config_and_its_forks_need_only_the_kept_base(base, fit, zoo_command):
    fit("run", *LORA, "--trainer.max_steps=2")
    shutil.rmtree("base")
    assert "Resuming" in zoo_command("fit", "--config=run/config.yaml", "--trainer.max_steps=3")
    fork = ["--trainer.default_root_dir=fork", "--model.lr=0.01", "--trainer.max_steps=4"]
    zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", *fork)
    before = zoo.load("fork")[0]
    shutil.rmtree("run")
    assert_opens_as_trained("fork", before, tolerance=0)


@pytest.mark.parametrize("source", ["base", "out"])
def test_the_base_is_copied_where_it_cannot_be_linked(base, monkeypatch, source):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    export(*zoo.load("base"), "out")
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    net = tune(zoo.load(source)[0])
    shutil.rmtree(source)
    assert_opens_as_trained("run", net)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["base", "out"])
def test_a_base_that_changed_since_it_was_loaded_is_refused_before_training(base, fit, source):
    export(*zoo.load("base"), "out")
    net = zoo.load(source)[0]
    fit("base", "--trainer.max_steps=4")
    shutil.rmtree("out")
    with pytest.raises(ZooError, match="Load it again"):
        tune(net)
    assert not Path("run/checkpoints").exists()
    assert_opens_as_trained("run", tune(zoo.load("base")[0]))


@pytest.mark.slow
@pytest.mark.parametrize("base_dtype", [None, "float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_base_that_was_loaded_in_another_dtype(corpus, zoo_command, dtype, base_dtype):
    export(sharpen(zoo.GPT(257, 16, 2, 1, 16)), ByteTokenizer(), "base")
    net = tune(zoo.load("base", dtype=dtype)[0], base_dtype=base_dtype)
    assert all(map(is_of_adapter, saved("run")["state_dict"]))
    reopened = LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net
    assert torch.equal(reopened.eval()(TOKENS), net.eval()(TOKENS))
    assert "val_loss" in zoo_command("validate", "run")
    dequantise(net)
    assert_opens_as_trained("run", net.float(), tolerance=1e-4)


def test_8_bit_weights_are_never_trained_or_saved(base):
    with pytest.raises(ZooError, match="8-bit weights cannot be trained"):
        training.fit(LanguageModel(zoo.load("base", dtype="int8")[0]), TextData("corpus.txt"), max_steps=1, **QUIET)
    net = zoo.load("base", dtype="int8")[0]
    net.norm.weight.data += 1
    with pytest.warns(UserWarning, match="changed after zoo.load"):
        assert_opens_as_trained("run", tune(net))


def test_a_longer_context(fit):
    fit("base", "--model.net.positions=RotaryPositions", "--trainer.max_steps=2")
    fit("run", *LORA, "--data.seq_len=32", "--model.net.context_length=32", "--trainer.max_steps=2")
    net = LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net
    assert net.context_length == zoo.load("run")[0].context_length == 32
    assert net.head.weight is net.embedding.weight
    assert_opens_as_trained("run", net)


@pytest.mark.slow
def test_a_missing_or_changed_base_is_named(base, fit, zoo_command):
    fit("run", *LORA, "--trainer.max_steps=2")
    shutil.rmtree("run/base")
    place = str(Path("base").resolve())
    Path("base").rename("elsewhere")
    assert f"its base {place} cannot be opened" in zoo_command("generate", "run", status=1)
    shutil.copytree("run", "base")
    assert "now holds the LoRA run itself" in zoo_command("generate", "run", status=1)
    shutil.copytree("elsewhere", "base", dirs_exist_ok=True)
    stored = saved("base")
    stored["state_dict"]["net.positions.table.weight"][-1, -1] += 1e-6
    torch.save(stored, "base/checkpoints/last.ckpt")
    assert f"{place}, has changed" in zoo_command("export", "run", "out", status=1)
    assert "model.pretrained (its weights)" in fit("run", *LORA, status=1)
    with pytest.raises(ZooError, match="that very base"):
        LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt", net=zoo.load("base")[0])
    fit("run", *LORA, "--model.pretrained=elsewhere", "--trainer.max_steps=3")
    zoo.load("run")


@pytest.mark.slow
def test_a_run_finds_its_base_from_another_folder_and_after_both_moved(base, monkeypatch, tmp_path):
    net = tune(zoo.load("base")[0])
    shutil.rmtree("run/base")
    Path("moved").mkdir()
    monkeypatch.chdir("moved")
    assert_opens_as_trained("../run", net)
    for name in ("base", "run"):
        (tmp_path / name).rename(name)
    assert_opens_as_trained("run", net)


@pytest.mark.slow
def test_the_base_can_be_an_export_or_a_lora_run(base, zoo_command):
    zoo_command("export", "base", "out")
    tune(zoo.load("out")[0], "first")
    net = tune(zoo.load("first")[0], "second")
    for folder in ("base", "out", "first"):
        shutil.rmtree(folder)
    assert_opens_as_trained("second", net)
    assert all(map(is_of_adapter, saved("second")["state_dict"]))
    assert zoo.load("second")[0].family == "gpt2"


@pytest.mark.slow
def test_a_bf16_base_has_fp32_adapters(base, fit):
    fit("run", *LORA, "--model.lora.base_dtype=bfloat16", "--model.lr=0.03", "--model.objective=MultiTokenPrediction")
    net = LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net
    assert all((weight.dtype is torch.float32) == is_of_adapter(name) for name, weight in net.named_parameters())
    assert_opens_as_trained("run", net.float())
    assert_opens_as_trained("cast", tune(zoo.load("base")[0], "cast", base_dtype="bfloat16").float())


@pytest.mark.slow
def test_a_balancing_bias_is_saved(fit, zoo_command):
    short = ["--data.path=corpus.txt", "--trainer.max_steps=1", "--data.global_batch_size=2"]
    zoo_command("fit", f"--config={ROOT}/configs/tiny_deepseek_v3.yaml", *short, "--trainer.default_root_dir=base")
    net = tune(zoo.load("base")[0])
    before, after = dict(zoo.load("base")[0].named_buffers()), dict(zoo.load("run")[0].named_buffers())
    torch.testing.assert_close(after, dict(net.named_buffers()), rtol=0, atol=0)
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert_opens_as_trained("run", net, tolerance=1e-4)


@pytest.mark.slow
def test_a_base_that_no_file_holds_is_saved_whole(base):
    assert_opens_as_trained("built", tune(sharpen(zoo.GPT(257, 16, 2, 1, 16)), "built"), tolerance=1e-4)
    net = zoo.load("base")[0]
    net.embedding.weight.data[[100, 101]] = net.embedding.weight.data[[101, 100]]  # the sum stays as it was
    with pytest.warns(UserWarning, match="changed after zoo.load"):
        tune(net)
    shutil.rmtree("base")
    assert_opens_as_trained("run", net)
    assert_opens_as_trained("run", LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net)
    with pytest.raises(ZooError, match="already has LoRA adapters"):
        LanguageModel(net)


def test_a_plain_trainer(base):
    model = LanguageModel(zoo.load("base")[0], lora={"rank": 2}, warmup_steps=0)
    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(model, torch.utils.data.DataLoader([(TOKENS[0], TOKENS[0])] * 2))
    trainer.save_checkpoint("own.ckpt")
    assert torch.equal(LanguageModel.load_from_checkpoint("own.ckpt").net(TOKENS), model.net(TOKENS))


def test_it_needs_a_pretrained_model(fit):
    assert "--model.pretrained" in fit("run", "--model.lora.rank=8", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_users_part_is_adapted_and_passes_the_checks(fit, dtype):
    fit("base", f"--config={ROOT}/examples/gated_attention.yaml", "--trainer.max_steps=1")
    assert "fails the check" not in fit("run", *LORA, f"--model.lora.base_dtype={dtype}", "--trainer.max_steps=3")
    assert any("gate" in key and value.any() for key, value in saved("run")["state_dict"].items() if key[-1] == "B")
    assert_opens_as_trained("run", LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net.float())
