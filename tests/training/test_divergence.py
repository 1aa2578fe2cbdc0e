"""A run that diverges says where and how to go on; and spikes that are skipped."""

import math
import shlex
from pathlib import Path

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
import zoo.training
from tests.helpers import ZOO, Observer, assert_identical, callback, finish, metrics, saved, start
from zoo.errors import Diverged
from zoo.runs.metrics import History
from zoo.training.callbacks import rescue

QUIET = ["--trainer.log_every_n_steps=100"]


class Spoil(Observer):
    """Before a step, makes the last rank's part of a weight infinite."""

    def __init__(self, step: int, name: str):
        self.step, self.name = step, name

    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.global_step + 1 == self.step and trainer.global_rank == trainer.world_size - 1:
            weight = model.get_parameter(self.name).data
            getattr(weight, "_local_tensor", weight)[0] = torch.inf


class Spike(Observer):
    """Multiplies the last rank's gradient of one weight, in some steps."""

    def __init__(self, steps: list[int], factor: float = 1e6, name: str = "net.blocks.0.ln2.weight"):
        self.steps, self.factor, self.name = steps, factor, name

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step + 1 in self.steps and trainer.global_rank == trainer.world_size - 1:
            grad = model.get_parameter(self.name).grad
            getattr(grad, "_local_tensor", grad).mul_(self.factor)


def flags_of(cls, **options):
    flags = [f"--trainer.callbacks.{key}={value}" for key, value in options.items()]
    return [f"--trainer.callbacks+={__name__}.{cls.__name__}", *flags]


def printed_command(error):
    program, *words = shlex.split(next(line for line in error.splitlines() if line.startswith("  zoo fit")))
    assert program == "zoo"
    return words


class Root(zoo.FeedForward):
    """Has no value for a large input."""

    def __init__(self, d_model, d_ff):
        super().__init__()
        self.out = nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.out((50 - x).sqrt())


class Regression(LightningModule):
    def __init__(self, lr: float = 0.001, is_manual: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = not is_manual
        last = zoo.TransformerDecoderBlock(8, 2, 16, norm=lambda _: nn.Identity(), mlp=Root)
        self.body = nn.Sequential(zoo.TransformerDecoderBlock(8, 2, 16), last)

    def training_step(self, batch, batch_idx):
        self.log("error", loss := self.body(batch[0]).square().mean())
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams["lr"])


@pytest.mark.parametrize(("is_manual", "accumulation"), [(False, 1), (False, 3), (True, 1)])
def test_a_users_module_is_told_the_first_tensor(is_manual, accumulation):
    x = torch.randn(30, 4, 8)
    x[7] = 100
    model, options = Regression(is_manual=is_manual), {"accelerator": "cpu", "precision": "32-true", "max_steps": 10}
    options |= {"accumulate_grad_batches": accumulation, "default_root_dir": "run", "save_every_steps": 1}
    with pytest.raises(Diverged) as caught:
        zoo.training.fit(model, DataLoader(TensorDataset(x)), **options)
    step, message = 7 // accumulation + 1, str(caught.value)
    assert f"non-finite loss at step {step}." in message and "the input of body.1.mlp.out, in layer 1." in message
    assert "fit(Regression(..., lr=0.00033), ..., ckpt_path='run/checkpoints/previous.ckpt'," in message
    assert [row["step"] for row in metrics("run")] == list(range(1, step))
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_spoilt_weight_is_named_and_every_step_before_is_kept(fit):
    error = fit("run", *QUIET, *flags_of(Spoil, step=7, name="net.blocks.1.ln2.weight"), status=3)
    assert "loss at step 7" in error and "the weight blocks.1.ln2.weight, in layer 1." in error
    fit("whole", "--trainer.log_every_n_steps=1")
    ours, theirs = ([(row["step"], row["train_loss"]) for row in metrics(name)] for name in ("run", "whole"))
    assert ours == theirs[3:6]  # step 4 had its row, as it was validated
    assert Path("run/loss.png").exists() and Path("run/layers.png").exists()


@pytest.mark.parametrize("factor", [".inf", ".nan"])
def test_a_gradient_is_named_though_clipping_spoils_all_others(fit, factor):
    error = fit("run", *QUIET, *flags_of(Spike, steps=[6], factor=factor), status=3)
    assert "gradient at step 6" in error and "the gradient of blocks.0.ln2.weight, in layer 0." in error
    assert metrics("run")[-1]["step"] == 5


@pytest.mark.slow
def test_the_printed_fork_passes_over_checkpoints_that_were_lost_already(fit, zoo_command):
    flags = ["--model.optimizer=SGD", "--model.lr=300", "--model.warmup_steps=2000", "--trainer.gradient_clip_val=0"]
    error = fit("my run", *flags, "--trainer.max_steps=150", "--keep_every_steps=2", "--model.decay_share=0", status=3)
    words = printed_command(error)
    parent = torch.load(words[words.index("--ckpt_path") + 1], weights_only=True)
    assert 0 < parent["global_step"] < saved("my run", "previous")["global_step"]
    assert "Finished at step 150" in zoo_command(*words)
    assert metrics("my run-fork")[-1]["val_loss"] < math.log(257)


def test_a_checkpoint_is_passed_over_where_only_the_gradient_shows_the_damage():
    """The figures of a LoRA run whose weights reached 1e7 behind a frozen norm, with a loss that stayed in bounds."""
    norms = [0.026, 0.97, 12.9, 0.24, 9e4, 1.4e-4, 1.2e-4, 1.5e10]
    history = History({"step": step, "train_loss": 5.6, "grad_norm": norm} for step, norm in enumerate(norms, 1))
    assert [step for step in range(1, 9) if rescue._is_good(step, history, Diverged("loss", 9))] == [1, 2, 3]


def test_the_fork_does_not_start_from_the_weights_that_gave_the_bad_gradient(fit):
    @zoo.register
    class Spectral(zoo.Muon):
        """A variant of Muon whose name does not say so."""

    flags = ["--model.optimizer=Spectral", "--trainer.val_check_interval=1"]
    error = fit("run", *flags, *flags_of(Spike, steps=[6], factor=".nan"), status=3)
    assert "gradient at step 6" in error and "To go on from step 4" in error and "--model.muon_lr" in error


def test_a_fork_that_diverges_at_once_goes_back_to_its_parent_or_starts_anew(fit, zoo_command):
    fit("parent", "--keep_every_steps=2", "--trainer.log_every_n_steps=1")
    flags = ["--ckpt_path=parent/checkpoints/step-6.ckpt", *flags_of(Spike, steps=[7], factor=".nan")]
    words = printed_command(fit("run", *flags, status=3))
    assert Path(words[words.index("--ckpt_path") + 1]).samefile("parent/checkpoints/step-4.ckpt")

    for step in (2, 4):
        Path(f"parent/checkpoints/step-{step}.ckpt").unlink()
    output = zoo_command(*printed_command(fit("again", *flags, status=3)), "--trainer.callbacks=null")
    assert "Forking" not in output and "Finished at step 12" in output


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--save_every_steps=100", "--trainer.val_check_interval=1"])
def test_with_no_good_checkpoint_the_command_starts_anew(fit, zoo_command, flag):
    error = fit("run", "--model.lr=1e30", flag, status=3)
    assert "in layer 0" in error and "--ckpt_path" not in error and [row["step"] for row in metrics("run")] == [1]
    assert "Finished at step 12" in zoo_command(*printed_command(error))
    assert "Finished at step 12" in fit("run")  # there was nothing to protect


@pytest.mark.slow
def test_a_tensor_within_a_compiled_model_is_named(fit):
    error = fit("run", "--model.lr=1e30", "--model.compile=model", status=3)
    assert "the output of blocks.0.ln1, in layer 0." in error


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_fault_on_one_rank_is_named_once(corpus, strategy):
    command = [*ZOO, "fit", "--config=tiny.yaml", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    output = finish(start(*command, *flags_of(Spoil, step=6, name="net.blocks.1.ln2.weight")), 3)
    assert output.count("the weight blocks.1.ln2.weight, in layer 1.") == output.count("last.ckpt") == 1
    output = finish(start(*command, "--model.lr=1e30", "--data.micro_batch_size=2"), 3)
    assert output.count("the output of blocks.0.ln1, in layer 0.") == 1


SKIPPING = ["--model.skip_spikes=10", "--trainer.log_every_n_steps=1"]


@pytest.mark.slow
@pytest.mark.parametrize("factor", ["1e6", ".nan"])
def test_a_spike_is_skipped_and_counted_and_the_run_resumes_exactly(fit, factor):
    flags = [
        *SKIPPING,
        "--keep_every_steps=1",
        "--model.weight_decay=0.1",
        *flags_of(Spike, steps=[9, 11], factor=factor),
    ]
    flags += ["--model.net.block.mlp=MixtureOfExperts", "--model.net.block.mlp.router=SigmoidRouter"]
    fit("whole", *flags)
    assert [row["skipped_steps"] for row in metrics("whole")] == [0] * 8 + [1, 1, 2, 2]
    before, after = (
        [(one := saved("whole", f"step-{n}"))["state_dict"], one["optimizer_states"][0]["state"]] for n in (8, 9)
    )
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    fit("run", *flags, *callback("Signal", after=10), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")
    assert metrics("run")[-1]["skipped_steps"] == 2


@pytest.mark.slow
def test_without_a_spike_the_option_changes_nothing(fit):
    fit("run", *SKIPPING)
    fit("plain", SKIPPING[1])
    assert_identical("run", "plain")
    assert "above 1" in fit("bad", "--model.skip_spikes=1", status=1)


@pytest.mark.slow
def test_a_lasting_rise_is_followed_and_a_lasting_fault_stops_the_run(fit):
    steps, flags = list(range(9, 31)), [*SKIPPING, "--trainer.max_steps=30"]
    fit("run", *flags, *flags_of(Spike, steps=steps))
    assert 0 < metrics("run")[-1]["skipped_steps"] <= 10
    assert "gradient at step 17" in fit("bad", *flags, *flags_of(Spike, steps=steps, factor=".nan"), status=3)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_all_ranks_skip_the_spike_of_one(fit, strategy):
    flags = [*SKIPPING, "--model.optimizer=adamw", *flags_of(Spike, steps=[10])]
    fit("one", *flags)
    flags += ["--trainer.devices=2", f"--trainer.strategy={strategy}", "--trainer.default_root_dir=run"]
    finish(start(*ZOO, "fit", "--config=tiny.yaml", *flags))
    assert metrics("run")[-1]["skipped_steps"] == 1
    assert metrics("run")[-1]["val_loss"] == pytest.approx(metrics("one")[-1]["val_loss"], abs=1e-4)
