"""Any LightningModule on any LightningDataModule gets the run folder, exact resuming, forks and several devices."""

import random
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate
from torchmetrics import MinkowskiDistance

import zoo
from benchmarks import stress
from tests.helpers import ROOT, ZOO, Observer, assert_identical, assert_same_curve, finish, metrics, saved, start
from zoo.errors import Interrupted, ZooError
from zoo.training import LanguageModel
from zoo.training import fit as fit_in_python

OWN = ["--model=own_module.Classifier", "--data=own_module.Majority", "--data.n_examples=125", "--data.batch_size=16"]
OWN += ["--trainer.max_epochs=3", "--trainer.precision=32-true", "--trainer.log_every_n_steps=2"]
QUICK = {"accelerator": "cpu", "precision": "32-true", "log_every_n_steps": 1}


class StopAt(Observer):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            import signal

            signal.raise_signal(signal.SIGTERM)


def stop_at(step):
    return [f"--trainer.callbacks+={__name__}.StopAt", f"--trainer.callbacks.step={step}"]


@pytest.fixture
def own(zoo_command):
    shutil.copy(ROOT / "examples/own_module.py", ".")
    yield lambda folder, *argv, status=0: zoo_command(
        "fit", *OWN, f"--trainer.default_root_dir={folder}", *argv, status=status
    )
    sys.modules.pop("own_module", None)


@pytest.mark.slow
def test_it_gets_the_run_folder(own, zoo_command):
    assert "Finished at step 21: val_loss" in own("run")
    assert [row["step"] for row in metrics("run") if "val_accuracy" in row] == [7, 14, 21]
    assert all({"train_loss", "lr", "grad_norm"} <= row.keys() for row in metrics("run"))
    assert Path("run/loss.png").exists() and Path("run/code/own_module.py").exists()
    assert "already finished" in zoo_command("fit", "--config=run/config.yaml")
    assert "model.lr: 0.003 there, 0.01 here" in own("run", "--model.lr=1e-2", status=1)
    assert "data.n_examples" in own("run", "--data.init_args.n_examples=130", status=1)
    assert "imports nothing by itself" in zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", status=1)
    assert "load_from_checkpoint" in zoo_command("generate", "run", status=1)
    model = sys.modules["own_module"].Classifier.load_from_checkpoint("run/checkpoints/last.ckpt")
    torch.testing.assert_close(model.state_dict(), saved("run")["state_dict"])


def test_runs_shows_the_settings_that_differ_without_the_hashes_that_follow(own, zoo_command):
    own("runs/a", "--trainer.max_steps=1")
    own("runs/b", "--trainer.max_steps=1", "--model.n_layers=1", "--seed_everything=1")
    assert set(zoo_command("runs", "--csv").splitlines()[0].split(",")[6:]) == {"model.n_layers", "seed_everything"}


def test_its_options_are_documented_and_checked(own, zoo_command):
    text = zoo_command("fit", *OWN[:2], "--help")
    assert "--model.n_layers" in text and "The number of blocks" in text and "--data.batch_size" in text
    assert "--model.lora" not in text
    config = yaml.safe_load(zoo_command("fit", *OWN, "--print_config"))
    assert config["data"] == {"class_path": "own_module.Majority", "init_args": {"n_examples": 125, "batch_size": 16}}
    assert "Did you mean model.n_layers?" in own("run", "--model.n_layer=1", status=1)
    assert "must be int" in own("run", "--model.n_layers=many", status=1)
    assert "no LightningModule named Majority" in own("run", "--model=own_module.Majority", status=1)


@pytest.mark.parametrize("step", [3, 7, 10])
def test_it_resumes_exactly_within_and_between_epochs(own, step):
    own("whole")
    own("run", *stop_at(step), status=143)
    assert f"Resuming at step {step}" in own("run")
    assert_identical("whole", "run")


@pytest.mark.slow
def test_it_forks_and_grows_under_a_schedule_that_is_made_anew(own):
    own("parent", "--keep_every_steps=10")
    own("fork", "--ckpt_path=parent/checkpoints/step-10.ckpt", "--model.lr=0.0015", "--data.batch_size=16")
    halved = [row["lr"] / 2 for row in metrics("parent") if row["step"] > 10]
    assert [row["lr"] for row in metrics("fork") if row["step"] > 10] == pytest.approx(halved)
    assert "Finished at step 28" in own("parent", "--trainer.max_epochs=4")
    own("long", "--trainer.max_epochs=4")
    assert metrics("parent")[-2]["lr"] == pytest.approx(metrics("long")[-2]["lr"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "FSDP2Strategy"])
def test_two_ranks_equal_one_and_resume_exactly(own, strategy):
    def ranks(folder, *argv, status=0):
        flags = [f"--trainer.default_root_dir={folder}", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
        finish(start(*ZOO, "fit", *OWN, "--model.dropout=0", *flags, *argv), status)

    own("one", "--model.dropout=0")
    ranks("two")
    assert_same_curve("one", "two")
    ranks("run", *stop_at(10), status=143)
    ranks("run")
    assert_identical("two", "run")


class Noisy(Dataset):
    """Augments with each of the three generators."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand()
        return index / 10 + 0.1 * noise, torch.tensor([index / 10])


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in random.sample(range(22), 22))


class ByLength:
    """A batch sampler with another number of batches in each epoch."""

    def __iter__(self):
        order, size = random.sample(range(22), 22), random.randint(3, 6)
        return (order[start : start + size] for start in range(0, 22, size))


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.layers(x.repeat(2, 1)), y.repeat(2, 1))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class OnPlateau(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            optimizer.step()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[index].parameters(), 0.01) for index in (0, 3)]


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(1, 23), 22), drop_last=True),
    "by length": lambda: DataLoader(Noisy(), batch_sampler=ByLength()),
    "iterable": lambda: DataLoader(Stream(), 4),
}


def train(folder, loader, cls=Regression, **options):
    validation = DataLoader(TensorDataset(torch.linspace(0, 2, 24).view(6, 4), torch.ones(6, 1)), 4)
    return fit_in_python(cls(), loader, validation, default_root_dir=folder, **{"max_steps": 14} | QUICK | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "loader", "options"),
    [
        *((Regression, name, {}) for name in LOADERS),
        (Regression, "shuffled", {"accumulate_grad_batches": 4}),
        (Regression, "shuffled", {"val_check_interval": 5, "limit_train_batches": 4}),
        (OnPlateau, "shuffled", {}),
        (TwoOptimizers, "shuffled", {}),
    ],
)
def test_pythons_fit_resumes_exactly(capsys, cls, loader, options):
    train("whole", LOADERS[loader](), cls, **options)
    assert ("exact only if" in capsys.readouterr().out) == (loader == "iterable")
    for step in (3, 6, 8):
        with pytest.raises(Interrupted):
            train("run", LOADERS[loader](), cls, callbacks=StopAt(step), **options)
    train("run", LOADERS[loader](), cls, **options)
    assert_identical("whole", "run")
    assert [row["step"] for row in metrics("run")] == list(range(1, 15))
    assert [row["lr"] for row in metrics("run")] == [row["lr"] for row in metrics("whole")]


def test_each_epoch_has_every_example_once_in_a_new_order_and_steps_the_scheduler():
    seen = []

    class Seen(Observer):
        def on_train_batch_start(self, trainer, model, batch, index):
            seen.extend(round(10 * y) for y in batch[1].flatten().tolist())

    train("run", LOADERS["shuffled"](), max_steps=12, callbacks=Seen())
    assert sorted(seen[:22]) == sorted(seen[22:]) == list(range(22)) and seen[:22] != seen[22:]
    assert [row["lr"] for row in metrics("run")] == [0.01] * 6 + [0.005] * 6


def test_a_distributed_sampler_is_refused_also_inside_a_batch_sampler():
    sampler = torch.utils.data.DistributedSampler(Noisy(), num_replicas=2, rank=0)
    batches = torch.utils.data.BatchSampler(sampler, 4, drop_last=False)
    for options in ({"sampler": sampler}, {"sampler": sampler, "batch_size": None}, {"batch_sampler": batches}):
        with pytest.raises(ZooError, match="Leave the DistributedSampler out"):
            train("run", DataLoader(Noisy(), **options))


def test_the_number_of_workers_changes_nothing():
    train("none", LOADERS["shuffled"]())
    train("two", DataLoader(Noisy(), 4, shuffle=True, num_workers=2))
    assert_identical("none", "two")


def test_other_data_or_another_module_is_another_experiment():
    def loader(last=0.0):
        x = torch.zeros(1000, 4)
        x[-1, -1] = last
        return DataLoader(TensorDataset(x, torch.zeros(1000, 1)), 4)

    def with_dropout():
        model = Regression()
        model.layers[2].p = 0.1
        return model

    def translating():
        model = Regression()
        model.source = "de"  # a name that zoo's own decoders use for something that does not count
        return model

    train("run", loader(), max_steps=1)
    with pytest.raises(ZooError, match=r"Regression\.source"):
        train("run", loader(), translating, max_steps=1)
    with pytest.raises(ZooError, match="its training set"):
        train("run", loader(1.0), max_steps=1)
    with pytest.raises(ZooError, match=r"Dropout\.p .*0.3 there, 0.1 here"):
        train("run", loader(), with_dropout, max_steps=1)


CHANGES = {
    "eval mode": lambda model: model.layers[1].eval(),
    "Regression.weight": lambda model: model.weight.fill_(2),
    "MinkowskiDistance.p": lambda model: setattr(model.metric, "p", 3),
    "activation": lambda model: setattr(model.layers[0], "activation", torch.tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_no_state_dict_holds_counts_too(name):
    def made(change=id):
        model = Regression()
        model.register_buffer("weight", torch.ones(()), persistent=False)
        model.metric, model.layers[0].activation = MinkowskiDistance(1), F.silu
        change(model)
        return model

    train("run", LOADERS["shuffled"](), made, max_steps=1)
    train("run", LOADERS["shuffled"](), made, max_steps=2)
    with pytest.raises(ZooError, match=name):
        train("run", LOADERS["shuffled"](), lambda: made(CHANGES[name]), max_steps=2)


def test_a_lambda_counts_without_the_rest_of_its_line():
    train("run", DataLoader(Noisy(), 4, collate_fn=lambda rows: default_collate(rows)), max_steps=1)
    train("run", DataLoader(Noisy(), 4, collate_fn=lambda rows: default_collate(rows)), max_steps=2)
    with pytest.raises(ZooError, match="different experiment"):
        train("run", DataLoader(Noisy(), 4, collate_fn=lambda rows: default_collate(rows[:2])), max_steps=2)


class ByHand(Regression):
    """Augments on the device, and lowers its rate itself."""

    def __init__(self, lr=0.01, optimizer=torch.optim.Adam, weight=1.0):
        super().__init__()
        self.lr, self.kind = lr, optimizer
        self.register_buffer("weight", torch.tensor(weight))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.training * torch.rand(()), batch[1]

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] /= 2

    def configure_optimizers(self):
        return self.kind(self.parameters(), self.lr)


def test_a_stop_within_an_epoch_does_not_end_it():
    class Pause(Observer):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    train("whole", LOADERS["shuffled"](), ByHand)
    train("run", DataLoader(Noisy(), 4, shuffle=True, num_workers=1), ByHand, callbacks=Pause())
    train("run", LOADERS["shuffled"](), ByHand)
    torch.testing.assert_close(saved("run")["state_dict"], saved("whole")["state_dict"], rtol=0, atol=0)


def test_a_fork_keeps_how_far_the_rate_has_fallen_and_refuses_what_it_would_lose():
    def fork(**options):
        train("fork", LOADERS["shuffled"](), lambda: ByHand(**options), ckpt_path="run/checkpoints/last.ckpt")

    train("run", LOADERS["shuffled"](), ByHand, max_steps=12)
    with pytest.raises(ZooError, match="new value of weight"):
        fork(weight=9.0)
    with pytest.raises(ZooError, match="must use Adam"):
        fork(optimizer=torch.optim.RMSprop)
    fork(lr=0.1)
    assert metrics("fork")[-1]["lr"] == pytest.approx(0.1 / 4)


class Awkward(Regression):
    def __init__(self, root: Path = Path("nowhere"), clip: float = float("inf"), width: int = 8):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.Linear(width, 1))

    def train_dataloader(self):
        return DataLoader(Noisy(), 4)


def test_paths_infinity_lazy_layers_and_bad_values(zoo_command):
    flags = ["fit", f"--model={__name__}.Awkward", "--trainer.default_root_dir=run", "--trainer.precision=32-true"]
    assert "could not be made" in zoo_command(*flags, "--model.width=-1", status=1)
    zoo_command(*flags)
    assert "already finished" in zoo_command("fit", "--config=run/config.yaml")


class Halved(LanguageModel):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / 2


def test_a_fork_does_not_drop_a_subclass(fit, zoo_command):
    fit("run", f"--model={__name__}.Halved", "--trainer.max_steps=1")
    flags = ["fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.default_root_dir=fork", "--trainer.max_steps=2"]
    assert "Halved" in zoo_command(*flags, status=1)
    assert "Changed: trainer.max_steps." in zoo_command(*flags, f"--model={__name__}.Halved")


class Tokens(LightningDataModule):
    def train_dataloader(self):
        tokens = torch.randint(20, (40, 9))
        return DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), 8, shuffle=True)

    val_dataloader = train_dataloader


def test_a_language_model_trains_on_data_of_the_users(zoo_command):
    flags = ["fit", f"--data={__name__}.Tokens", "--model.net.d_model=16", "--trainer.max_steps=3"]
    assert "vocab_size" in zoo_command(*flags, status=1)
    assert "val_perplexity" in zoo_command(*flags, "--model.net.vocab_size=20")
    folder = fit_in_python(LanguageModel(zoo.GPT(20, 16, 2, 1, 8)), Tokens(), max_steps=3, accumulate_grad_batches=2)
    assert metrics(folder)[-1]["step"] == 3


class Bigram(LightningModule):
    def __init__(self, table: nn.Module, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.table = table

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.table(batch.tokens).flatten(0, 1), batch.targets.flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def test_a_module_of_the_users_trains_on_text_and_takes_classes(zoo_command, corpus):
    flags = ["fit", f"--model={__name__}.Bigram", f"--data.path={corpus}", "--trainer.max_steps=20", "--data.seq_len=8"]
    assert "Set --model.table" in zoo_command(*flags, status=1)
    flags += ["--model.table=torch.nn.Embedding", "--model.table.num_embeddings=257", "--model.table.embedding_dim=257"]
    zoo_command(*flags, "--model.rate=5e-1", "--trainer.default_root_dir=run", "--data.micro_batch_size=4")
    assert metrics("run")[-1]["train_loss"] < 2.5 and metrics("run")[-1]["lr"] == 0.5
    assert "already finished" in zoo_command("fit", "--config=run/config.yaml")


@pytest.mark.slow
def test_it_survives_the_stress_script():
    assert stress.survives(kills=3, devices=1, folder=Path("stress"), own_module=True)


class Experts(LightningModule):
    """Leaves its block's terms to zoo."""

    def __init__(self, as_mapping=False):
        super().__init__()
        torch.manual_seed(0)
        router = partial(zoo.SigmoidRouter, balance_loss=1.0, bias_rate=0.01)
        self.block = zoo.TransformerDecoderBlock(8, 2, 16, mlp=partial(zoo.MixtureOfExperts, router=router))
        self.as_mapping = as_mapping

    def training_step(self, x):
        loss = F.mse_loss(self.block(x[:, :-1]), x[:, 1:])
        return {"loss": loss} if self.as_mapping else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class CollectingExperts(Experts):
    def training_step(self, x):
        with zoo.collect() as terms:
            loss = super().training_step(x)
        self.log("train_loss", loss)
        self.totals = {part: total + vars(self).get("totals", {}).get(part, 0) for part, total in terms.totals.items()}
        return loss + sum(terms.losses.values())

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        for part, total in vars(self).pop("totals").items():
            part.update_buffers(total)


@pytest.mark.parametrize(("accumulation", "as_mapping"), [(1, False), (2, True)])
def test_terms_apply_once_whether_or_not_the_module_collects_them(accumulation, as_mapping):
    loader = DataLoader(torch.randn(16, 6, 8), 4)
    options = QUICK | {"max_epochs": 2, "accumulate_grad_batches": accumulation}
    left, collected = Experts(as_mapping), CollectingExperts()
    rows, wanted = (metrics(fit_in_python(model, loader, **options)) for model in (left, collected))
    assert left.block.mlp.router.balancing_bias.any() and "training_step" not in vars(left)
    torch.testing.assert_close(left.state_dict(), collected.state_dict())
    assert all(row["balance_loss"] > 0 and row["max_load"] >= 1 for row in rows)
    if accumulation == 1:
        assert [row["train_loss"] for row in rows] == pytest.approx([row["train_loss"] for row in wanted])
