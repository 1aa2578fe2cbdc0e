"""layers.csv holds the run's true figures, and taking them changes nothing."""

import copy
import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
from tests.helpers import ZOO, Observer, assert_identical, callback, finish, saved, sharpen, start
from zoo.kernels.scores import Scores
from zoo.runs.layers import LayerHistory
from zoo.training import LanguageModel, TextData, fit
from zoo.training.callbacks import layers
from zoo.training.callbacks.layers import LayerMonitor

fit_in_python = partial(fit, accelerator="cpu", precision="32-true")
del fit  # the name of the fixture that runs the command

COLUMNS = ["step", "layer", "activation_rms", "gradient_rms", "weight_rms", "update_rms", "max_attention_score"]
EXPERTS = ["--model.net.block.mlp=MixtureOfExperts", "--model.net.block.mlp.router=SigmoidRouter"]


class Unwatched(Observer):
    def setup(self, trainer, model, stage):
        next(one for one in trainer.callbacks if isinstance(one, LayerMonitor)).net = nn.Identity()


UNWATCHED = f"--trainer.callbacks+={__name__}.Unwatched"


class Classifier(LightningModule):
    def __init__(self, dropout=0.0, is_manual=False, compiled=None):
        super().__init__()
        self.automatic_optimization = not is_manual
        blocks = [sharpen(zoo.TransformerDecoderBlock(8, 2, 16, dropout=dropout)).train() for _ in range(2)]
        self.body = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(dropout, inplace=True), *blocks)
        if compiled:
            self.body = torch.compile(self.body, backend=compiled)

    def training_step(self, batch):
        loss = self.body(batch[0]).square().mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rows(folder):
    with (Path(folder) / "layers.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def rms(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).square().mean().sqrt().item()


@pytest.mark.parametrize(("is_manual", "accumulation"), [(False, 1), (False, 2), (True, 1)])
def test_the_figures_of_a_users_module_are_those_by_hand(is_manual, accumulation):
    model, x = Classifier(is_manual=is_manual), torch.randn(4, 5, 8)
    model.body[0] = nn.Identity()  # so that micro-batches give the same step
    twin, loader = copy.deepcopy(model), DataLoader(TensorDataset(x), 4 // accumulation)
    folder = fit_in_python(model, loader, max_steps=1, accumulate_grad_batches=accumulation)

    streams = [x, twin.body[2](x)]
    streams.append(twin.body[3](streams[1]))
    streams[2].square().mean().backward()
    for layer, (row, block) in enumerate(zip(rows(folder), twin.body[2:], strict=True)):
        heads = nn.functional.linear(block.ln1(streams[layer]), block.attn.in_proj_weight, block.attn.in_proj_bias)
        q, k, _ = heads.view(4, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        score = (q @ k.mT / 2).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf).max().item()
        gradient = rms(weight.grad for weight in block.parameters())
        wanted = [1, layer, rms([streams[layer + 1]]), gradient, rms(model.body[2 + layer].parameters())]
        assert row == pytest.approx(dict(zip(COLUMNS, [*wanted, 0.1 * gradient, score], strict=True)), rel=1e-4)
    assert (folder / "layers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [EXPERTS, ["--model.net.activation_checkpointing=true", "--data.micro_batch_size=4"]])
def test_it_changes_no_bit(fit, flags):
    fit("run", "--model.net.dropout=0.2", *flags)
    fit("plain", "--model.net.dropout=0.2", *flags, UNWATCHED)
    assert_identical("run", "plain")
    assert [list(row) for row in rows("run")] == [COLUMNS] * 6 and not list(Path("plain").glob("layers.*"))


@pytest.mark.slow
def test_it_survives_a_crash_and_a_fork_inherits_it(fit, zoo_command):
    fit("whole")
    fit("run", *callback("Crash", after=11), status=1)  # past the row of step 10, with a checkpoint of step 8
    with Path("run/layers.csv").open("a") as file:
        file.write("11,0,0.3")
    fit("run")
    assert Path("run/layers.csv").read_text() == Path("whole/layers.csv").read_text()
    zoo_command("fit", "--ckpt_path=run/checkpoints/previous.ckpt", "--model.lr=0.1", "--trainer.default_root_dir=fork")
    assert rows("fork")[:2] == rows("run")[:2] and rows("fork")[2:4] != rows("run")[2:4]


def test_what_a_layer_lacks_stays_empty(fit):
    fit("run", "--model.net.block.attn=Mamba2", "--model.frozen=[blocks.0.*]", "--trainer.max_steps=1")
    frozen, trained = rows("run")
    assert list(frozen) == ["step", "layer", "activation_rms", "weight_rms"] and list(trained) == COLUMNS[:-1]


def test_a_long_row_is_scored_in_tiles(corpus, monkeypatch):
    sizes, dense = [], Scores.dense
    monkeypatch.setattr(Scores, "dense", lambda self: sizes.append(self.q.size(2)) or dense(self))

    def largest_score(name):
        torch.manual_seed(0)
        model = LanguageModel(sharpen(zoo.GPT(257, 8, 2, 1, 2048)))
        data = TextData(corpus, global_batch_size=1)
        folder = fit_in_python(model, data, max_steps=1, default_root_dir=name, callbacks=Clear())
        return rows(folder)[0]["max_attention_score"]

    class Clear(Observer):
        def on_train_start(self, *_):
            sizes.clear()

    whole = largest_score("whole")
    assert sizes == [layers.MAX_QUERIES]
    monkeypatch.setattr(layers, "MAX_SCORES", 2 * 2048 * 100)
    assert largest_score("tiled") == pytest.approx(whole) and sizes == [100] * 5 + [12]


def test_the_picture_takes_zeros_and_non_finite_figures():
    values = [0.0, float("inf"), float("nan"), 3e38, 1e-3]
    history = LayerHistory({"step": 1, "layer": n} | dict.fromkeys(COLUMNS[2:], x) for n, x in enumerate(values))
    history.plot(Path("layers.png"))
    assert Path("layers.png").stat().st_size > 5000


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    yield lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch._dynamo.reset()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["true", "model"])
def test_compiled_it_changes_no_bit_and_adds_no_graph(fit, graphs, mode):
    flags = [f"--model.compile={mode}", "--model.net.dropout=0.1", "--model.net.activation_checkpointing=true"]
    fit("plain", *flags, "--trainer.limit_val_batches=0", UNWATCHED)
    before = graphs()
    torch._dynamo.reset()
    fit("run", *flags, "--trainer.limit_val_batches=0")
    assert graphs() == 2 * before > 0
    torch.testing.assert_close(saved("run")["state_dict"], saved("plain")["state_dict"], rtol=0, atol=0)
    assert [list(row) for row in rows("run")] == [COLUMNS] * 6


@pytest.mark.slow
def test_a_users_compiled_module_keeps_its_statistics_and_its_graph(graphs):
    loader, weights, counts = DataLoader(TensorDataset(torch.randn(8, 5, 8)), 4), [], []
    for name, callbacks in {"plain": [Unwatched()], "run": []}.items():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = Classifier(dropout=0.1, compiled="aot_eager")
        fit_in_python(model, loader, max_steps=3, default_root_dir=name, callbacks=callbacks)
        weights.append(model.state_dict())
        counts.append(graphs())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert counts == [1, 2] and [list(row) for row in rows("run")] == [COLUMNS] * 4


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "compiled"), [("ddp", "false"), ("fsdp2", "false"), ("fsdp2", "true")])
def test_two_ranks_give_the_figures_of_one_and_change_no_bit(fit, strategy, compiled):
    flags = [*(EXPERTS if compiled == "false" else []), "--model.optimizer=adamw", "--trainer.max_steps=3"]
    fit("one", *flags)
    flags += ["--trainer.devices=2", f"--trainer.strategy={strategy}", f"--model.compile={compiled}"]
    command = [*ZOO, "fit", "--config=tiny.yaml", "--data.micro_batch_size=2", *flags]
    finish(start(*command, "--trainer.default_root_dir=run"))
    finish(start(*command, "--trainer.default_root_dir=plain", UNWATCHED))
    assert_identical("run", "plain")
    torch.testing.assert_close(rows("run"), rows("one"), rtol=2e-3, atol=0)


@pytest.mark.slow
def test_spread_experts_and_split_sequences_give_the_figures_of_one_rank(fit):
    flags = [*EXPERTS, "--model.optimizer=adamw", "--trainer.max_steps=3"]
    fit("one", *flags)
    flags += ["--trainer.devices=2", "--trainer.strategy=FSDP2Strategy", "--trainer.default_root_dir=run"]
    flags += ["--trainer.strategy.expert_parallel=2", "--trainer.strategy.context_parallel=2"]
    finish(start(*ZOO, "fit", "--config=tiny.yaml", *flags))
    torch.testing.assert_close(rows("run"), rows("one"), rtol=2e-3, atol=0)
