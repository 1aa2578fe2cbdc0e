"""LanguageModel as an ordinary LightningModule."""

import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import zoo
from tests.helpers import ROOT, Signal, assert_identical, finish, metrics, start
from zoo.errors import Interrupted
from zoo.training import LanguageModel, TextData, fit
from zoo.training.messages import quiet

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def small(**options):
    torch.manual_seed(0)
    return zoo.GPT(257, 16, 2, 1, 8, **options)


def masked_rows(count=16):
    """Rows with very different numbers of targets, and some with none."""
    tokens = torch.randint(257, (count, 8), generator=torch.Generator().manual_seed(0))
    return TensorDataset(
        tokens, tokens.roll(-1, 1).masked_fill(torch.arange(8) < torch.arange(count)[:, None] % 10, -100)
    )


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(masked_rows())


def trained_on(rows, batch_size, **options):
    net = small(block=partial(zoo.TransformerDecoderBlock, mlp=zoo.MixtureOfExperts))
    model = LanguageModel(net, optimizer="SGD", lr=0.5, objective=partial(zoo.NextToken, z_loss=0.01))
    trainer = lightning.Trainer(max_steps=4, enable_checkpointing=False, **QUIET, **options)
    trainer.fit(model, DataLoader(rows, batch_size))
    return net.state_dict()


@pytest.mark.parametrize("rows", [masked_rows(), Unsized()], ids=["sized", "unsized"])
def test_masked_targets_give_the_same_steps_under_any_split(rows):
    wanted = trained_on(rows, 6)  # an epoch's last step has 4 rows
    for size in (1, 3):
        torch.testing.assert_close(trained_on(rows, size, accumulate_grad_batches=6 // size), wanted)


@pytest.mark.slow
def test_masked_targets_give_the_same_steps_on_two_ranks():
    Path("ranks.py").write_text(
        "import torch\nfrom tests.training.test_lightning import *\n"
        "torch.save(trained_on(masked_rows(), 2, accumulate_grad_batches=2, devices=2, use_distributed_sampler=True), "
        "f'rank{torch.distributed.get_rank()}.pt')"
    )
    finish(start(sys.executable, "ranks.py"))
    order = [torch.randperm(16, generator=torch.Generator().manual_seed(epoch)) for epoch in (0, 1)]  # the sampler's
    rows = TensorDataset(*masked_rows()[torch.cat(order)])
    torch.testing.assert_close(torch.load("rank0.pt"), trained_on(rows, 8))


def test_a_stock_trainer_with_a_datamodule_saves_loads_and_resumes():
    class Mine(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(masked_rows(), 4)

        val_dataloader = train_dataloader

    model, trainer = LanguageModel(small(), lr=0.01, schedule=zoo.Cosine), lightning.Trainer(max_epochs=2, **QUIET)
    trainer.fit(model, Mine())
    path = trainer.checkpoint_callback.best_model_path
    loaded = LanguageModel.load_from_checkpoint(path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.hparams.lr == 0.01 and isinstance(loaded.schedule, zoo.Cosine)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.02
    assert trainer.callback_metrics["val_loss"] < 5.5
    (more := lightning.Trainer(max_epochs=3, **QUIET)).fit(loaded, Mine(), ckpt_path=path)
    assert more.global_step == 12
    with pytest.raises(ValueError, match="load_from_checkpoint"):
        zoo.load(path)


def test_a_runs_checkpoint_loads_as_a_lightning_module(corpus):
    model = LanguageModel(small(), objective="MultiTokenPrediction")
    folder = fit(model, TextData(corpus), max_steps=2, accelerator="cpu")
    loaded = LanguageModel.load_from_checkpoint(folder / "checkpoints/last.ckpt")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert LanguageModel.load_from_checkpoint(ROOT / "tests/stored/1/run/checkpoints/last.ckpt").hparams.lr == 0.05


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [[], ["--model.optimizer={class_path: SGD, init_args: {momentum: 0.5}}"]])
def test_a_stock_cli(corpus, monkeypatch, optimizer):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    flags = ["fit", "--model.net=zoo.GPT", "--model.net.vocab_size=257", "--model.net.d_model=8", *optimizer]
    flags += ["--model.net.context_length=8", "--model.net.block.mlp=zoo.SwiGLU", f"--data.path={corpus}"]
    cli = LightningCLI(LanguageModel, TextData, args=[*flags, "--trainer.max_steps=2", "--trainer.accelerator=cpu"])
    path = cli.trainer.checkpoint_callback.best_model_path
    for net in (zoo.load(path)[0], LanguageModel.load_from_checkpoint(path).net):
        torch.testing.assert_close(net.state_dict(), cli.model.net.state_dict())
    again = LightningCLI(LanguageModel, TextData, args=[*flags, "--trainer.max_steps=3", f"--ckpt_path={path}"])
    assert again.trainer.global_step == 3


class OwnStep(LanguageModel):
    def training_step(self, batch, batch_idx):
        if self.global_step >= 3:
            self.log("mine", 10.0 * self.global_step)
        return 2 * self.net(batch.tokens, batch.targets)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_mine", 7.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class OwnScheduler(LanguageModel):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


@pytest.mark.parametrize(("cls", "peak"), [(OwnStep, 0.1), (OwnScheduler, 0.02)])
@pytest.mark.parametrize("stop", [2, 8])
def test_a_subclass_is_obeyed_logged_and_resumed(corpus, cls, peak, stop):
    def run(folder, **options):
        data = TextData(corpus, micro_batch_size=8)
        fit(cls(small()), data, max_steps=6, log_every_n_steps=1, default_root_dir=folder, accelerator="cpu", **options)

    run("whole")
    with pytest.raises(Interrupted):
        run("run", callbacks=Signal(after=stop))
    run("run")
    assert_identical("whole", "run")
    rows = metrics("run")
    assert [row["lr"] for row in rows] == pytest.approx([peak * 0.5**step for step in range(6)])
    if cls is OwnStep:
        assert [row.get("mine") for row in rows] == [None, None, None, 30, 40, 50] and rows[-1]["val_mine"] == 7
        assert rows[0]["train_loss"] == pytest.approx(2 * 5.55, rel=0.02)


@pytest.mark.parametrize("source", ["loader", "text"])
def test_the_learning_rate_finder_sweeps_and_its_choice_holds(corpus, source):
    rates = []

    class Watched(LanguageModel):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    model = Watched(small(), optimizer="adamw", warmup_steps=0, decay_share=0.0)
    finder = LearningRateFinder(1e-5, 0.1, num_training_steps=20, early_stop_threshold=None)
    if source == "loader":
        lightning.Trainer(max_steps=3, callbacks=finder, **QUIET).fit(model, DataLoader(masked_rows(), 4))
    else:
        fit(model, TextData(corpus), max_steps=3, callbacks=finder, accelerator="cpu")
    assert rates[:20] == sorted(set(rates[:20])) and rates[0] < 1e-4 and rates[19] > 0.05
    assert rates[20:] == [model.hparams.lr] * 3 != [0.003] * 3


@pytest.mark.slow
def test_two_devices_in_a_notebook(corpus):
    Path("cell.py").write_text(
        "import sys\nsys.ps1 = '>>> '\n"  # how Lightning knows a notebook, when it is imported
        "import torch, zoo\nfrom zoo.training import *\n"
        "net = zoo.GPT(257, 16, 2, 1, 8)\n"
        "folder = fit(LanguageModel(net), TextData('corpus.txt'), max_steps=3, devices=2, accelerator='cpu')\n"
        "torch.testing.assert_close(zoo.load(folder)[0].state_dict(), net.state_dict())"
    )
    assert "2 x cpu" in finish(start(sys.executable, "cell.py"))
    assert metrics(next(Path("runs").iterdir()))[-1]["step"] == 3


def test_quiet_lets_a_warning_through_that_a_user_can_act_on():
    net = small(block=partial(zoo.TransformerDecoderBlock, mlp=zoo.MLP))
    with pytest.warns(UserWarning, match="model.optimizer.momentum"), quiet():
        LanguageModel(net, optimizer="SGD", momentum=0.5).configure_optimizers()
