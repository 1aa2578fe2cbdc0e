"""DPO and distillation follow their papers' formulas, under any split of the batch."""

import copy
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml

import zoo
from tests.data.tokenizer_kinds import write_rows
from tests.helpers import ZOO, assert_identical, assert_same_curve, callback, finish, metrics, saved, sharpen, start
from zoo.components import head
from zoo.data.tokenizers import ByteTokenizer
from zoo.io.export import export
from zoo.models.cost import traced_flops_per_token
from zoo.training import LanguageModel, TextData
from zoo.training import fit as fit_in_python

PAIRS = [{"prompt": f"{n}?", "chosen": "yes" + "!" * (n % 5), "rejected": "no" * (n % 3 + 1)} for n in range(10)]
DPO = ["--config=dpo.yaml", "--model.pretrained=base"]
DISTILLATION = ["--config=tiny.yaml", "--model.objective=Distillation", "--model.objective.teacher=base"]
IDEAS = {"dpo": DPO, "dpo with lora": [*DPO, "--model.lora.rank=2"], "distillation": DISTILLATION}


@pytest.fixture
def pairs():
    write_rows("pairs.jsonl", PAIRS)
    Path("dpo.yaml").write_text(
        "model: {objective: DPO, optimizer: adamw, lr: 0.01, warmup_steps: 0}\n"
        "data: {path: pairs.jsonl, val_share: 0.3, global_batch_size: 4}\n"
        "trainer: {max_steps: 8, val_check_interval: 4, num_sanity_val_steps: -1, log_every_n_steps: 2,"
        " accelerator: cpu, precision: 32-true}\n"
    )


@pytest.fixture
def base(fit, pairs):
    """Training moves its routers' bias, which the reference must not follow."""
    experts = ["--model.net.block.mlp=MixtureOfExperts", "--model.net.block.mlp.router=SigmoidRouter"]
    fit("base", *experts, "--model.net.context_length=32", "--trainer.max_steps=2")


def log_probability(model, prompt, answer):
    asked, written = [*f"User:\n{prompt}".encode(), 256, *b"Assistant:\n"], [*answer.encode(), 256]
    logits = model(torch.tensor([asked + written])).logits[0, len(asked) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(written), reduction="sum")


def margins(model, reference, rows):
    def gain(row, side):
        return log_probability(model, row["prompt"], row[side]) - log_probability(reference, row["prompt"], row[side])

    return torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])


@pytest.mark.parametrize("micro_batch_size", [1, 3, 6])
def test_dpo_takes_the_steps_of_the_papers_formula_in_transformers(pairs, micro_batch_size, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 257 * 40)
    export(sharpen(zoo.GPT(257, 16, 2, 2, 32)), ByteTokenizer(), "base")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base").eval()
    reference, optimizer = copy.deepcopy(theirs).requires_grad_(False), torch.optim.SGD(theirs.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(-F.logsigmoid(0.3 * margins(theirs, reference, PAIRS[:6])).mean())
        losses[-1].backward()
        optimizer.step()
    held_out = margins(theirs, reference, PAIRS[6:]).detach()

    net, tokenizer = zoo.load("base")
    recipe = {"optimizer": "SGD", "lr": 0.01, "warmup_steps": 0, "decay_share": 0}
    sizes = {"val_share": 0.4, "global_batch_size": 6, "micro_batch_size": micro_batch_size}
    model = LanguageModel(net, objective=partial(zoo.DPO, beta=0.3), **recipe)
    data = TextData("pairs.jsonl", tokenizer=tokenizer, **sizes)
    rows = metrics(fit_in_python(model, data, max_steps=3, log_every_n_steps=1, precision="32-true"))
    assert [row["train_loss"] for row in rows] == pytest.approx([loss.item() for loss in losses], abs=1e-4)
    assert rows[-1]["val_loss"] == pytest.approx(-F.logsigmoid(0.3 * held_out).mean().item(), abs=1e-4)
    assert rows[-1]["val_accuracy"] == (held_out > 0).float().mean() and "val_bpb" not in rows[-1]
    tokens = torch.randint(257, (2, 16))
    assert not torch.allclose(reference(tokens).logits, theirs(tokens).logits, atol=1e-2)
    torch.testing.assert_close(net.eval()(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


def test_under_lora_the_reference_is_the_base_and_no_copy(base):
    net, tokenizer = zoo.load("base")
    start = copy.deepcopy(net)
    model = LanguageModel(net, objective="DPO", lora={"rank": 2, "dropout": 0.5}, lr=0.05, warmup_steps=0)
    fit_in_python(model, TextData("pairs.jsonl", tokenizer=tokenizer, global_batch_size=4), max_steps=4)
    assert not list(model.objective.parameters())
    assert not all(map(torch.equal, net.buffers(), start.buffers()))
    tokens = torch.randint(257, (4, 32))
    tuned = net.eval()(tokens)
    with model.objective.reference.of(net.train()) as reference:
        torch.testing.assert_close(reference(tokens), start(tokens))
    assert net.training and torch.equal(net.eval()(tokens), tuned) and not torch.allclose(tuned, start(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("idea", IDEAS)
def test_it_learns_resumes_exactly_and_scores_what_it_saves(zoo_command, base, idea):
    def fit(folder, *flags, status=0):
        return zoo_command("fit", *IDEAS[idea], f"--trainer.default_root_dir={folder}", *flags, status=status)

    fit("whole")
    first, *_, last = (row["val_loss"] for row in metrics("whole") if "val_loss" in row)
    assert last < first
    fit("run", *callback("Signal", after=5), status=143)
    fit("run")
    assert_identical("whole", "run")
    assert not any("weight" in name for name in saved("run")["state_dict"] if name.startswith("objective."))
    scored = re.search(r"val_loss ([\d.]+)", zoo_command("validate", "run"))
    assert float(scored[1]) == pytest.approx(last, abs=1e-4)
    assert "val_bpb" in zoo_command("validate", "run", "--data.path=corpus.txt")
    assert "Memory per device" in zoo_command("plan", *IDEAS[idea])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("idea", "strategy"), [("dpo", "ddp"), ("dpo", "fsdp2"), ("dpo with lora", "fsdp2"), ("distillation", "fsdp2")]
)
def test_two_ranks_equal_one(zoo_command, base, idea, strategy):
    zoo_command("fit", *IDEAS[idea], "--trainer.default_root_dir=one")
    flags = ["--trainer.default_root_dir=two", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    finish(start(*ZOO, "fit", *IDEAS[idea], *flags, "--data.micro_batch_size=1"))
    assert_same_curve("one", "two", tolerance=1e-3)


@pytest.mark.slow
def test_a_fork_keeps_the_reference_of_its_parent(zoo_command, base):
    zoo_command("fit", *DPO, "--trainer.default_root_dir=run", "--keep_every_steps=4")
    fork = ["fit", "--ckpt_path=run/checkpoints/step-4.ckpt", "--trainer.accelerator=cpu"]
    zoo_command(*fork, "--trainer.default_root_dir=fork", "--model.objective.beta=0.2")
    assert saved("fork")["teachers"] == saved("run")["teachers"]
    assert "--plot" in zoo_command("validate", "fork", "--plot=loss.png", status=1)


@pytest.mark.parametrize("source", ["base", "exported"])
def test_a_dpo_run_keeps_its_starting_model(zoo_command, fit, pairs, source):
    fit("base", "--model.net.context_length=32", "--trainer.max_steps=2")
    zoo_command("export", "base", "exported")
    command = ["fit", "--config=dpo.yaml", f"--model.pretrained={source}"]
    zoo_command(*command, "--trainer.default_root_dir=whole")
    zoo_command(*command, "--trainer.default_root_dir=run", *callback("Signal", after=5), status=143)
    shutil.rmtree(source)
    zoo_command("fit", "--config=run/config.yaml", "--trainer.callbacks=[]")
    assert_identical("whole", "run")
    Path("run").rename("moved")
    scored = re.search(r"val_loss ([\d.]+)", zoo_command("validate", "moved"))
    assert float(scored[1]) == pytest.approx(metrics("whole")[-1]["val_loss"], abs=1e-4)
    fork = ["--ckpt_path=moved/checkpoints/last.ckpt", "--trainer.default_root_dir=fork", "--trainer.max_steps=9"]
    zoo_command("fit", *fork, "--trainer.accelerator=cpu")
    assert saved("fork")["teachers"] == saved("whole")["teachers"]


def test_a_reference_that_is_stored_as_a_path_alone_is_found_there(zoo_command, base):
    zoo_command("fit", *DPO, "--trainer.default_root_dir=run", "--trainer.max_steps=1")
    wanted, contents = zoo_command("validate", "run"), torch.load("run/checkpoints/last.ckpt")
    torch.save(contents | {"reference": contents["reference"]["source"]}, "run/checkpoints/last.ckpt")
    shutil.rmtree("run/base")
    assert zoo_command("validate", "run") == wanted


def test_scoring_pairs_does_not_load_the_tuned_model_twice(zoo_command, base, monkeypatch):
    zoo_command("fit", *DPO, "--trainer.default_root_dir=run", "--trainer.max_steps=1")
    monkeypatch.setattr("zoo.cli.validate.load", lambda source: pytest.fail("It was loaded without its reference."))
    assert "val_accuracy" in zoo_command("validate", "run")


@pytest.mark.parametrize(
    ("flags", "rate"),
    [([], 1e-3), (["--model.objective=DPO"], 1e-4), (["--model.lr=3e-3", "--model.objective=DPO"], 3e-3)],
)
def test_the_chat_preset_has_a_lower_rate_for_dpo(zoo_command, flags, rate):
    config = yaml.safe_load(zoo_command("fit", "--config=chat.yaml", *flags, "--print_config"))
    assert config["model"]["lr"] == rate and "dpo_lr" not in config


def test_the_reference_pass_stays_out_of_the_layers_figures(base):
    net, tokenizer = zoo.load("base")
    model = LanguageModel(net, objective="DPO", lora={"rank": 2})
    with zoo.record(net) as seen, model.objective.reference.of(net) as reference:
        reference(torch.tensor([tokenizer.encode("the cat")]))
    assert not seen.stream


@pytest.mark.slow
def test_a_teacher_is_found_from_any_folder(zoo_command, base, monkeypatch):
    data = f"--data.path={Path('corpus.txt').absolute()}"
    zoo_command("fit", *DISTILLATION, data, "--trainer.default_root_dir=run", *callback("Signal", after=5), status=143)
    monkeypatch.chdir("run")
    assert "Resuming at step 5" in zoo_command("fit", "--config=config.yaml", "--trainer.callbacks=[]")
    LanguageModel.load_from_checkpoint("checkpoints/last.ckpt")


def test_a_reference_that_has_no_source_is_saved(pairs):
    model = LanguageModel(zoo.GPT(257, 16, 2, 1, 32), objective="DPO")
    start = copy.deepcopy(model.net.state_dict())
    folder = fit_in_python(model, TextData("pairs.jsonl", global_batch_size=2), max_steps=2)
    loaded = LanguageModel.load_from_checkpoint(folder / "checkpoints/last.ckpt")
    torch.testing.assert_close(loaded.objective.reference.net.state_dict(), start)


@pytest.mark.slow
def test_what_cannot_work_is_refused_before_anything_is_written(zoo_command, base):
    def refusal(*flags):
        message = zoo_command("fit", *flags, "--trainer.default_root_dir=run", status=1)
        assert not Path("run").exists()
        return message

    assert "Set --model.objective DPO" in refusal(*DPO, "--model.objective=NextToken")
    assert "DPO needs rows with" in refusal(*DPO, "--data.path=corpus.txt")
    assert "new tokens" in refusal(*DPO, "--data.special_tokens=['<think>']")
    fork = ["--ckpt_path=base/checkpoints/last.ckpt", "--data.path=pairs.jsonl", "--trainer.max_steps=4"]
    assert "--model.pretrained" in refusal(*fork, "--model.objective=DPO")
    assert "needs a teacher" in refusal(*DISTILLATION[:2])
    assert "another tokenizer" in refusal(*DISTILLATION, "--data.tokenizer=bpe", "--data.vocab_size=270")
    assert "teacher's context" in refusal(*DISTILLATION, "--model.net.context_length=64")


@pytest.mark.parametrize(("weight", "temperature"), [(1.0, 1.0), (0.3, 2.0)])
def test_distillation_follows_its_formula_a_chunk_at_a_time(weight, temperature, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 257 * 5)
    export(sharpen(zoo.GPT(257, 24, 2, 1, 16)), ByteTokenizer(), "teacher")
    objective = zoo.Distillation(16, 257, teacher="teacher", weight=weight, temperature=temperature)
    net, batch = sharpen(zoo.GPT(257, 16, 2, 1, 16)), zoo.Batch(*torch.randint(257, (2, 3, 16)))
    batch.targets[0, :7] = -100
    ours, theirs = (model(batch.tokens)[batch.targets >= 0] for model in (net, objective.teacher))
    plain = F.cross_entropy(ours, batch.targets[batch.targets >= 0], reduction="sum")
    p, q = ((logits / temperature).softmax(1) for logits in (theirs, ours))
    divergence = temperature**2 * (p * (p / q).log()).sum()
    wanted = torch.autograd.grad((1 - weight) * plain + weight * divergence, list(net.parameters()))

    rows, logits = [], head.Head.logits
    monkeypatch.setattr(head.Head, "logits", lambda self, x: rows.append(x.shape[:-1].numel()) or logits(self, x))
    sums = objective(net, batch)
    found = torch.autograd.grad(sum(sums.values()), list(net.parameters()))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sums, {"train_loss": plain, "teacher_loss": weight * divergence})
    assert max(rows) == 5
    torch.testing.assert_close(objective.validate(net, batch), {"val_loss": plain})

    def flops(forward, **teachers):
        return traced_flops_per_token(LanguageModel(net), 16, forward, 3, **teachers)

    student, teacher = flops(lambda: net(batch.tokens)), flops(lambda: objective.teacher(batch.tokens))
    assert flops(lambda: objective(net, batch), teachers=[objective.teacher]) == pytest.approx(student + teacher / 3)
