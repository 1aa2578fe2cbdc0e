"""The optimizer, the schedule and the objective as parts."""

import math
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

import zoo
from tests.helpers import assert_identical, callback, finish, metrics, saved, sharpen, start
from zoo import registry
from zoo.components import head
from zoo.optim.optimizers import make_optimizer
from zoo.optim.shards import full_tensor
from zoo.training import LanguageModel


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.names(torch.optim.Optimizer))
def test_each_optimizer_resumes_exactly(fit, name):
    flags = [f"--model.optimizer={name}", "--trainer.max_steps=4"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=2), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")


class RowNormalisedMuon(zoo.Muon):
    """A variant of Muon, with an option and a state of its own."""

    def __init__(self, params, *, beta: float = 0.9, **settings):
        super().__init__(params, **settings)
        self.beta = beta

    def updates(self, params, group):
        pairs = list(zip(super().updates(params, group), self.buffers(params, "squares"), strict=True))
        for update, squares in pairs:
            squares.lerp_(update.float().square(), 1 - self.beta)
        return [0.1 * update / (squares.mean(-1, keepdim=True).sqrt() + 1e-8) for update, squares in pairs]


class Soap(torch.optim.Optimizer):
    """RMSprop, which for hidden matrices runs in the eigenbasis of their gradients' covariance."""

    def __init__(self, params, lr: float, *, every: int = 3):
        super().__init__(params, {"lr": lr, "every": every})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for param in group["params"]:
                state, grad = self.state[param], param.grad
                state["count"] = state.get("count", -1) + 1
                if group["param_kind"] == "hidden":
                    state["covariance"] = 0.9 * state.get("covariance", 0) + grad.T @ grad
                    if state["count"] % group["every"] == 0:
                        state["basis"] = torch.linalg.eigh(state["covariance"]).eigenvectors
                    grad = grad @ state["basis"]
                state["squares"] = 0.9 * state.get("squares", 0) + grad.square()
                update = grad / (state["squares"].sqrt() + 1e-8)
                param.data -= group["lr"] * (update @ state["basis"].T if "basis" in state else update)


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "option", "n_kept"), [(RowNormalisedMuon, "beta=0.8", 2), (Soap, "every=4", 4)])
def test_a_users_optimizer_for_hidden_matrices_trains_and_resumes_exactly(fit, cls, option, n_kept):
    zoo.register(cls)
    flags = [f"--model.optimizer={cls.__name__}", f"--model.optimizer.{option}", "--model.lr=0.02"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=6), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")
    assert metrics("run")[-1]["val_loss"] < metrics("run")[0]["train_loss"] - 0.5
    stored = saved("run")["optimizer_states"][0]
    hidden = next(group["params"] for group in stored["param_groups"] if group["param_kind"] == "hidden")
    assert [len(stored["state"][index]) for index in hidden] == [n_kept] * 8


class RowScaled(torch.optim.Optimizer):
    """Its state has another shape than the parameter."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            state = self.state[param]
            state["rows"] = state.get("rows", 0) + param.grad.square().sum(-1, keepdim=True)
            param -= 0.1 * param.grad / state["rows"].sqrt()


def steps_from_a_saved_state(name, layout):
    """One step on a plain weight, and a second from the saved state on `layout` of it."""
    torch.manual_seed(0)
    weight, state = torch.randn(5, 4), None
    settings = {"optimizer": name, "lr": 0.1, "muon_lr": 0.1, "weight_decay": 0, "betas": (0.9, 0.95), "momentum": 0.95}
    for arrange in (torch.clone, layout):
        param = torch.nn.Parameter(arrange(weight))
        group = {"params": [("weight", param)], "param_kind": "hidden", "lr": 0.1, "lr_scale": 1}
        optimizer = make_optimizer([group], settings)
        if state:
            optimizer.load_state_dict(state)
        param.grad = arrange(torch.randn(5, 4))
        optimizer.step()
        weight, state = full_tensor(param.detach()), optimizer.state_dict()
    return weight


def on_two_ranks():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = partial(distribute_tensor, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    for name in [RowScaled, RowNormalisedMuon, *registry.names(torch.optim.Optimizer)]:
        if name != "Adafactor":
            torch.testing.assert_close(*(steps_from_a_saved_state(name, layout) for layout in (sharded, torch.clone)))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_each_optimizers_state_moves_onto_shards():
    Path("ranks.py").write_text("from tests.training.test_recipe import on_two_ranks\non_two_ranks()")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    finish(start(*torchrun, "--nproc-per-node=2", "ranks.py"))


def test_an_optimizer_gets_the_rate_the_decay_and_its_own_options():
    sgd = partial(torch.optim.SGD, momentum=0.5)
    optimizer = LanguageModel(zoo.GPT(9, 8, 2, 1, 4), optimizer=sgd, lr=0.1, weight_decay=0.2).configure_optimizers()
    settings = {g["name"]: (g["lr"], g["weight_decay"], g["momentum"]) for g in optimizer.param_groups}
    decayed, kept = (0.1, 0.2, 0.5), (0.1, 0, 0.5)
    assert settings == {"embeddings": kept, "hidden": decayed, "head": decayed, "vectors": kept}


def test_a_saved_state_survives_a_new_option_of_the_optimizer():
    model = LanguageModel(zoo.GPT(9, 8, 2, 1, 4), optimizer="Adam")
    state, optimizer = model.configure_optimizers().state_dict(), model.configure_optimizers()
    for group in optimizer.param_groups:
        group["newer"] = 3
    optimizer.load_state_dict(state)
    assert all(group["newer"] == 3 for group in optimizer.param_groups)


@pytest.mark.slow
def test_patterns_scale_and_freeze(fit):
    flags = ["--model.frozen=[positions]", '--model.lr_scales={"blocks.0": 0, "*.bias": 2}', "--trainer.max_steps=2"]
    fit("short", *flags, "--trainer.max_steps=1")
    fit("run", *flags)
    before, after = (saved(run)["state_dict"] for run in ("short", "run"))
    still = {
        name.split(".")[1:3] == ["blocks", "0"] or "positions" in name
        for name in after
        if after[name].equal(before[name])
    }
    assert still == {True} and not after["net.blocks.1.mlp.0.weight"].equal(before["net.blocks.1.mlp.0.weight"])
    assert after["net.positions.table.weight"].equal(before["net.positions.table.weight"])
    assert "no parameter matches 'blocks.7'" in fit("other", "--model.frozen=[blocks.7]", status=1)

    model = LanguageModel(zoo.GPT(9, 8, 2, 1, 4), weight_decay=0.2, decay_scales={"*.mlp": 0.5}, lr_scales={"*.2": 3})
    groups = model.configure_optimizers().param_groups
    settings = {name: (group["lr"], group["weight_decay"]) for group in groups for name in group["param_names"]}
    assert settings["blocks.0.mlp.0.weight"] == (0.02, 0.1) and settings["blocks.0.mlp.2.weight"] == (0.06, 0.1)


def test_muon_takes_each_stacked_matrix_and_no_router():
    block = partial(zoo.TransformerDecoderBlock, mlp=zoo.MixtureOfExperts)
    net = zoo.GPT(9, 8, 2, 1, 4, block=block)
    optimizer = LanguageModel(net).configure_optimizers()
    taken = dict(zip(*(optimizer.param_groups[0][key] for key in ("param_names", "params")), strict=True))
    stack = next(param for param in taken.values() if param.dim() == 3)
    assert not [name for name in taken if "router" in name]

    alone = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    stack.grad = torch.randn_like(stack)
    for matrix, grad in zip(alone, stack.grad, strict=True):
        matrix.grad = grad.clone()
    optimizer.step()
    zoo.Muon([{"params": alone, "param_kind": "hidden", "lr_scale": 1}], 1, 0, (0.9, 0.95), 0.02, 0.95).step()
    torch.testing.assert_close(stack, torch.stack(alone))


def test_schedules_set_the_rate(fit):
    @zoo.register
    class Halving(zoo.Schedule):
        def __init__(self, warmup_steps: int, *, every: int = 1) -> None:
            self.start, self.every = warmup_steps, every

        def __call__(self, step, total):
            return 0.5 ** (max(0, step - self.start) // self.every)

    fit("cosine", "--model.schedule=Cosine", "--model.final_lr_share=0.1")
    wanted = [1, *(0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 10)) for step in range(3, 12, 2))]
    assert [row["lr"] / 0.02 for row in metrics("cosine")] == pytest.approx(wanted)
    fit("own", "--model.schedule=Halving", "--model.schedule.every=4")
    assert [row["lr"] / 0.02 for row in metrics("own")] == [1, 1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("chunk", [2**23, 5 * 9])
def test_objectives_equal_their_formulas(monkeypatch, chunk):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", chunk)
    net, tokens, targets = sharpen(zoo.GPT(9, 8, 2, 1, 8)), torch.randint(9, (2, 8)), torch.randint(9, (2, 8))
    targets[0, :3] = -100
    batch = zoo.Batch(tokens, targets, torch.tensor([[0] * 5 + [1] * 3] * 2))
    logits, mtp = net(tokens, documents=batch.documents), zoo.MultiTokenPrediction(8, 9, weight=0.5)
    plain = F.cross_entropy(logits.mT, targets, reduction="sum")
    hidden = net(tokens, documents=batch.documents, hidden=True)
    inside = [0, 1, 2, 3, 5, 6]
    ahead = net.head(hidden + F.silu(mtp.layers[0](hidden)))[:, inside]
    second = 0.5 * F.cross_entropy(ahead.mT, targets[:, 1:][:, inside], reduction="sum")
    cases = [
        (zoo.NextToken(8, 9), {}),
        (zoo.NextToken(8, 9, z_loss=0.1), {"z_loss": 0.1 * logits.logsumexp(-1)[targets >= 0].square().sum()}),
        (mtp, {"multi_token_loss": second}),
    ]
    for objective, further in cases:
        results = [objective(net, batch), {"train_loss": plain} | further]
        gradients = [torch.autograd.grad(sum(r.values()), list(net.parameters()), retain_graph=True) for r in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_train_loss_stays_the_cross_entropy_and_a_term_has_its_column(fit):
    fit("plain", "--trainer.log_every_n_steps=1")
    fit("run", "--trainer.log_every_n_steps=1", "--model.objective.z_loss=0.1")
    first = metrics("run")[0]
    assert first["train_loss"] == pytest.approx(metrics("plain")[0]["train_loss"])
    assert first["z_loss"] == pytest.approx(0.1 * math.log(257) ** 2, rel=0.02)


@pytest.mark.slow
def test_they_are_listed_printed_and_part_of_the_identity(fit, zoo_command):
    assert all(name in zoo_command("list") for name in ("Cosine", "MultiTokenPrediction", "z_loss", "SGD", "muon"))
    flags = ["--model.optimizer=SGD", "--model.optimizer.momentum=0.5", "--model.schedule=Cosine"]
    model = yaml.safe_load(zoo_command("fit", *flags, "--print_config"))["model"]
    assert (model["optimizer"]["init_args"]["momentum"], model["schedule"]["class_path"]) == (0.5, "Cosine")
    assert "nesterov" in zoo_command("fit", "--model.optimizer.help", "SGD")
    fit("run", *flags, "--trainer.max_steps=1")
    assert "model.optimizer.momentum: 0.5 there, 0.6 here" in fit(
        "run", *flags, "--model.optimizer.momentum=0.6", status=1
    )
    assert "set model.lr" in fit("run", *flags, "--model.optimizer.lr=0.1", status=1)
    assert "Resuming" in zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_steps=2")
