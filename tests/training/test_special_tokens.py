"""Tuning on tokens that the base never saw: added ones, and an end of a turn whose row was never trained."""

import pytest
import torch

import zoo
from tests.data.templates import TEMPLATES, tokenizer_for
from tests.data.tokenizer_kinds import chat, write_rows
from tests.helpers import assert_identical, assert_same_curve, callback, finish, saved, sharpen
from tests.training.test_distributed import DDP, FSDP2, launch
from zoo import training
from zoo.data.tokenizers import ByteTokenizer
from zoo.inference.chat import Chat
from zoo.io.export import export
from zoo.training import LanguageModel, TextData

ANSWER = "<think><maybe></think><yes>"
LORA = ["--model.lora.rank=4"]
BASE, ROWS = ["--model.pretrained=base", "--model.net.context_length=48"], "--data.path=rows.jsonl"
TUNE = [*BASE, ROWS, "--data.special_tokens=[<think>, </think>, <maybe>, <yes>]"]
QUIET = {"enable_progress_bar": False, "accelerator": "cpu", "precision": "32-true"}


def write_answers(answer):
    return write_rows("rows.jsonl", [{"messages": chat(str(number), answer)} for number in range(20)])


@pytest.fixture
def base():
    export(sharpen(zoo.GPT(257, 16, 2, 2, 48)), ByteTokenizer(), "base")
    write_answers(ANSWER)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], LORA], ids=["whole", "lora"])
def test_added_tokens_are_trained_resumed_and_exported(base, fit, zoo_command, flags):
    flags = [*TUNE, *flags, "--model.optimizer=adamw", "--model.lr=0.03", "--trainer.max_steps=60"]
    fit("whole", *flags)
    fit("run", *flags, *callback("Signal", after=3), status=143)
    zoo_command("fit", "--config=run/config.yaml", *callback("Signal", after=2), status=143)
    zoo_command("fit", "--ckpt_path=run/checkpoints/last.ckpt")
    assert_identical("whole", "run")

    zoo_command("export", "run", "out")
    zoo_command("validate", "run")
    zoo_command("validate", "run", "--data.path=corpus.txt")
    tokens = torch.tensor([[257, 97, 258]])
    logits = LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").net(tokens)
    for source in ("run", "out"):
        net, tokenizer = zoo.load(source)
        assert tokenizer.encode(ANSWER, special_tokens=True) == [257, 259, 258, 260]
        torch.testing.assert_close(net(tokens), logits, rtol=0, atol=1e-4)
        assert zoo_command("chat", source, "--prompt=7", "--temperature=0") == ANSWER + "\n"


def test_the_rows_move_ten_times_as_fast_as_the_adapters(base, fit):
    flags = ["--trainer.max_steps=1", "--model.warmup_steps=0", "--model.decay_share=0", "--model.lr=0.001"]
    fit("run", *TUNE, *LORA, *flags)
    moves = {name.rpartition(".")[2]: weight.abs().max().item() for name, weight in saved("run")["state_dict"].items()}
    assert [moves["B"], moves["rows"]] == pytest.approx([0.001, 0.01], rel=0.01)


@pytest.mark.slow
def test_ddp_and_fsdp2_train_the_rows_as_one_process_does(base, fit):
    fit("whole", *TUNE, *LORA)
    finish(launch("run", *TUNE, *LORA, *DDP, *callback("Signal", after=5)), 143)
    finish(launch("run", *TUNE, *LORA, *FSDP2))
    assert_same_curve("whole", "run")
    torch.testing.assert_close(saved("run")["state_dict"], saved("whole")["state_dict"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_lora_learns_to_stop_at_a_token_whose_row_was_never_trained(dtype):
    tokenizer = tokenizer_for(TEMPLATES["plain"])
    net, markers = sharpen(zoo.GPT(tokenizer.vocab_size, 32, 2, 1, 48, tie_head=False)), tokenizer.markers.ids
    net.head.weight.data[256:] = net.embedding.weight.data[256:] = 0  # as in Llama 3's base models
    export(net, tokenizer, "base", remote_code=True)
    net, tokenizer = zoo.load("base", dtype=dtype)
    before = net.head.weight.float() + 0
    data = TextData(write_answers("ok"), tokenizer=tokenizer, global_batch_size=2)
    model = LanguageModel(net, lora={"rank": 4}, lr=0.03)
    tuned, tokenizer = zoo.load(training.fit(model, data, max_steps=60, **QUIET))
    assert {"".join(Chat(tuned, tokenizer, temperature=0).answer(str(number))) for number in range(10)} == {"ok"}
    changed = (tuned.head.weight != before).any(1).nonzero().flatten().tolist()
    assert changed == sorted([markers["<|turn|>"], markers["<|done|>"]])


@pytest.mark.slow
def test_a_checkpoint_without_rows_goes_on_without(base, fit, monkeypatch):
    flags = [*BASE, ROWS, *LORA]
    with monkeypatch.context() as patch:
        patch.setattr(TextData, "template_tokens", lambda _: [])
        fit("whole", *flags)
        fit("run", *flags, *callback("Signal", after=3), status=143)
    fit("run", *flags)
    assert_identical("whole", "run")
    assert "and the rows of 1 token" in fit("new", *flags)


@pytest.mark.slow
def test_a_fork_onto_other_data_adds_the_rows_that_it_needs(base, fit, zoo_command):
    def fork(run, folder, *flags):
        flags = [f"--ckpt_path={run}/checkpoints/last.ckpt", f"--trainer.default_root_dir={folder}", *flags]
        zoo_command("fit", *flags, f"--trainer.max_steps={saved(run)['global_step'] + 1}")
        state = saved(folder)["state_dict"]
        return state["net.embedding.weight_lora.tokens"].tolist(), state["net.embedding.weight_lora.rows"]

    fit("text", *BASE, *LORA, "--trainer.max_steps=2")
    tokens, rows = fork("text", "chats", ROWS)
    assert tokens == [256] and rows.any()

    write_answers("b</think>")
    fit("plain", *TUNE, *LORA, "--trainer.max_steps=2")
    before = saved("plain")["state_dict"]["net.embedding.weight_lora.rows"]
    write_answers(ANSWER)
    tokens, rows = fork("plain", "thinking", "--model.lr=1e-9")
    assert tokens == [256, 258, 257, 259, 260] and before.any()
    torch.testing.assert_close(rows, torch.cat([before, torch.zeros(3, 16)]))


@pytest.mark.parametrize(
    ("flag", "is_trained"),
    [
        ("--model.frozen=[embedding, head]", False),
        ("--trainer.precision=bf16-mixed", True),
        pytest.param("--model.compile=true", True, marks=pytest.mark.slow),
    ],
)
def test_the_rows_follow_the_recipe(base, fit, flag, is_trained):
    fit("run", *TUNE, *LORA, "--trainer.max_steps=2", flag)
    assert saved("run")["state_dict"]["net.embedding.weight_lora.rows"].any(1).tolist() == [is_trained] * 5
