"""PEFT adapters, in and out. The tests marked `hub` have peft itself as the judge."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zoo
from tests.helpers import ROOT, sharpen
from tests.io.cases import tiny_config
from tests.io.oracle import assert_same_logits, save_random
from tests.test_hub import FIRST, MODEL, SECOND, hub  # noqa: F401
from zoo.components.roles import description_of
from zoo.data.tokenizers import ByteTokenizer
from zoo.errors import ZooError
from zoo.io import checkpoint
from zoo.io.families import FAMILIES
from zoo.io.loading import load_description
from zoo.io.lora_base import record_base
from zoo.io.peft.export import export_adapter
from zoo.models.lora import LoRA, adapt_rows, add_adapters, is_of_adapter
from zoo.models.vocabulary import grow_vocabulary

TOKENS = torch.tensor([[256, 3, 97, 5, 200, 7, 97, 31, 3, 120, 64, 5]])
Q_PROJ = "base_model.model.model.layers.1.self_attn.q_proj"


def save_base(family="llama", folder="base", **changes):
    torch.manual_seed(0)
    return save_random(tiny_config(family, **changes), folder)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    if isinstance(model, str):
        return zoo.load(model)[0](tokens)
    return model.eval()(tokens, use_cache=False).logits


@torch.no_grad()
def save_run(source, file, rows=(3, 97), new_tokens=0, dtype="float32", **options):
    """A LoRA checkpoint with noise on all that a run trains."""
    (net, tokenizer), lora = zoo.load(source, dtype=dtype), LoRA(**{"rank": 2} | options)
    base = record_base(net)
    grow_vocabulary(net, net.vocab_size + new_tokens)
    add_adapters(net, lora)
    adapt_rows(net, list(rows))
    frozen = {name for name, _ in net.named_parameters(remove_duplicate=False) if not is_of_adapter(name)}
    state = {f"net.{name}": value for name, value in net.state_dict().items() if name not in frozen}
    for name, value in state.items():
        if name.endswith((".B", ".rows", "balancing_bias")):
            value += 0.2 * torch.randn_like(value)
    contents = {"state_dict": state, "lora": {"scale": lora.scale, "base": base}}
    checkpoint.write(checkpoint.header(net, tokenizer) | contents, Path(file))
    return file


def save_by_hand(folder="adapter", tensors=None, **options):
    """An adapter on one projection of `save_base()`. Returns B @ A."""
    A, B = torch.randn(2, 32), torch.randn(len(load_file("base/model.safetensors")[Q_PROJ[17:] + ".weight"]), 2) / 8
    Path(folder).mkdir(exist_ok=True)
    own = {f"{Q_PROJ}.lora_A.weight": A, f"{Q_PROJ}.lora_B.weight": B} | (tensors or {})
    save_file({name: value for name, value in own.items() if value is not None}, f"{folder}/adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": "base",
        "r": 2,
        "lora_alpha": 6,
        "target_modules": ["q_proj"],
    }
    Path(folder, "adapter_config.json").write_text(json.dumps(config | options))
    return B @ A


def with_update(model, update):
    model.model.layers[1].self_attn.q_proj.weight.data += update
    return logits(model)


def options_in(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 8, "rank_pattern": {"k_proj": 4, "q_proj": 2}, "alpha_pattern": {r"^model\.layers\.1\..*": 1}}, 0.5),
    ],
)
def test_an_adapter_opens_merged_with_its_base(options, scale):
    model = save_base()
    assert_same_logits(zoo.load("base")[0](TOKENS), before := logits(model))
    wanted = with_update(model, scale * save_by_hand(**options))
    assert not torch.allclose(before, wanted, atol=1e-2)
    assert_same_logits(logits("adapter"), wanted)
    with zoo.defer_weights():
        net, _ = zoo.load("adapter")
    assert_same_logits(net(TOKENS), wanted)


def test_weights_beside_an_adapter_are_its_base(zoo_command):
    wanted = with_update(save_base(), 3 * save_by_hand("base", base_model_name_or_path="./gone"))
    assert_same_logits(logits("base"), wanted)
    zoo_command("export", "base", "merged")
    assert_same_logits(logits("merged"), wanted)


def test_older_weights_are_a_pickle_of_tensors():
    wanted = with_update(save_base(), 3 * save_by_hand())
    torch.save(load_file("adapter/adapter_model.safetensors"), "adapter/adapter_model.bin")
    Path("adapter/adapter_model.safetensors").unlink()
    assert_same_logits(logits("adapter"), wanted)


def test_an_adapter_from_before_transformers_5_has_each_expert_apart():
    model, expert = save_base("mixtral"), "base_model.model.model.layers.0.block_sparse_moe.experts.1.w3"
    up = model.model.layers[0].mlp.experts.gate_up_proj.data[1].chunk(2)[1]
    A, B = torch.randn(2, 32), torch.randn(len(up), 2) / 8
    tensors = {f"{expert}.lora_A.weight": A, f"{expert}.lora_B.weight": B}
    up += 3 * B @ A
    wanted = with_update(model, 3 * save_by_hand(tensors=tensors, target_modules=["q_proj", "w3"]))
    assert_same_logits(logits("adapter"), wanted)
    with pytest.raises(ZooError, match="each expert apart"):
        export_adapter(save_run("adapter", "run.ckpt"), "out")


def test_an_adapter_on_the_hub_takes_the_revision_of_its_base(hub):  # noqa: F811
    wanted = with_update(save_base(), 3 * save_by_hand(base_model_name_or_path=MODEL, revision=FIRST))
    for commit, folder in ((FIRST, "base"), (SECOND, "adapter")):
        hub.commits[commit] = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    hub.main = SECOND
    assert_same_logits(logits(MODEL), wanted)
    export_adapter(save_run(f"{MODEL}@{FIRST}", "run.ckpt"), "out")
    assert (options_in("out")["base_model_name_or_path"], options_in("out")["revision"]) == (MODEL, FIRST)
    hub.status = 503
    assert_same_logits(logits(f"{MODEL}@{SECOND}"), wanted)


def test_an_adapter_brings_its_tokens_and_template_and_the_base_the_rest():
    save_base(tie_word_embeddings=True)
    Path("base/chat_template.jinja").write_text("the base's")
    Path("base/generation_config.json").write_text('{"eos_token_id": [256, 10]}')
    save_by_hand(tensors={"base_model.model.lm_head.weight": (rows := torch.randn(258, 32))})
    assert zoo.load("adapter")[1].settings.templates == {"default": "the base's"}
    (library := ByteTokenizer().as_library()).add_special_tokens(["<tool>"])
    library.save("adapter/tokenizer.json")
    Path("adapter/tokenizer_config.json").write_text('{"chat_template": "its own"}')
    net, tokenizer = zoo.load("adapter")
    assert tokenizer.settings.templates == {"default": "its own"} and tokenizer.end_tokens == (256, 10)
    assert tokenizer.encode("<tool>", special_tokens=True) == [257]
    assert net.head.weight is net.embedding.weight and torch.equal(net.head.weight, rows)
    assert load_description("adapter")[0] == description_of(net)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"next_years_option": 1}, "next_years_option"),
        ({"r": 4}, "no update of rank 4"),
        ({"lora_alpha": "16"}, "wrong type"),
        ({"target_modules": ["k_proj"]}, "leave out"),
        ({"exclude_modules": ".*q_proj"}, "leave out"),
        ({"layers_to_transform": 0}, "leave out"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./gone"}, r"\./gone does not exist"),
        ({"base_model_name_or_path": "adapter"}, "is an adapter too"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": None}}, "lacks the weight .*lora_B"),
        ({"tensors": {"base_model.model.score.weight": torch.ones(2, 32)}}, "score.weight"),
        ({"tensors": {"base_model.model.model.norm.weight": torch.ones(1)}}, "norm.weight has the shape"),
        ({"tensors": {"base_model.model.lm_head.weight": torch.ones(258, 32)}}, "258 rows in embed_tokens"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(changes, message):
    save_base(tie_word_embeddings=False)
    save_by_hand(**changes)
    with pytest.raises(ZooError, match=f"The adapter adapter: .*{message}"):
        zoo.load("adapter")


@pytest.mark.parametrize("folder", ["adapter", "base"])
def test_a_lora_run_on_an_adapter_keeps_both_it_and_its_base(folder, corpus, zoo_command):
    save_base()
    save_by_hand(folder)
    flags = [f"--model.pretrained={folder}", "--model.lora.rank=2", "--data.path=corpus.txt", "--data.seq_len=16"]
    zoo_command("preview", *flags)
    zoo_command("fit", *flags, "--trainer.max_steps=2", "--model.lr=0.03", "--trainer.default_root_dir=run")
    wanted = logits("run")
    for name in {"base", folder}:
        shutil.rmtree(name)
    assert torch.equal(logits("run"), wanted)
    assert f"an adapter for {Path('out/base').resolve()}" in zoo_command("export", "run", "out", "--adapter")
    shutil.rmtree("run")
    assert_same_logits(logits(str(Path("out").rename("moved"))), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_adapter_opens_as_its_run(family):
    save_base(family)
    assert export_adapter(save_run("base", "run.ckpt"), "out") == str(Path("base").resolve())
    assert_same_logits(logits("out"), logits("run.ckpt"))


def test_the_adapters_of_a_chain_of_runs_are_stacked():
    save_base(tie_word_embeddings=False)
    save_run("base", "first.ckpt", rows=[3, 257], new_tokens=2, rank=3, scale=0.5)
    export_adapter(save_run("first.ckpt", "second.ckpt", rows=[5], targets="mlp"), "out")
    tokens, options = torch.tensor([[3, 257, 258, 5, 9]]), options_in("out")
    assert_same_logits(logits("out", tokens), logits("second.ckpt", tokens))
    assert {options["r"], *options["rank_pattern"].values()} == {3, 5} and not options["modules_to_save"]
    assert options["trainable_token_indices"] == {name: [3, 5, 257, 258] for name in ("model.embed_tokens", "lm_head")}


def test_rounding_the_base_adds_nothing_to_the_adapter():
    save_base()
    export_adapter(save_run(save_run("base", "first.ckpt"), "second.ckpt", dtype="bfloat16"), "out")
    assert not options_in("out")["modules_to_save"]
    assert options_in("out")["trainable_token_indices"]["model.embed_tokens"] == [3, 97]


@pytest.mark.slow
def test_a_base_that_transformers_cannot_find_is_written_too(fit, zoo_command):
    fit("pretrained", "--trainer.max_steps=1")
    export_adapter(save_run("pretrained", "run.ckpt"), "of_a_run")
    assert_same_logits(logits("of_a_run/base"), logits("pretrained"))
    assert_same_logits(logits("of_a_run"), logits("run.ckpt"))

    zoo_command("export", "pretrained", "base")
    fit("run", "--model.pretrained=base", "--model.lora.rank=2", "--trainer.max_steps=1")
    shutil.rmtree("base")
    save_base("gpt2")
    assert export_adapter("run", "of_a_changed_base") == str(Path("of_a_changed_base/base").resolve())
    assert_same_logits(logits("of_a_changed_base"), logits("run"))


def test_what_is_no_adapter_for_peft_is_refused(zoo_command):
    save_base()
    assert "is no LoRA run" in zoo_command("export", "base", "out", "--adapter", status=1)
    assert "int8" in zoo_command("export", save_run("base", "8.ckpt", (), dtype="int8"), "out", "--adapter", status=1)
    net = zoo.GPT(257, 16, 2, 1, 16, positions=zoo.ALiBiPositions)
    state = {f"net.{name}": value for name, value in net.state_dict().items()}
    checkpoint.write(checkpoint.header(net, ByteTokenizer()) | {"state_dict": state}, Path("alibi.ckpt"))
    refusal = zoo_command("export", save_run("alibi.ckpt", "run.ckpt"), "out", "--adapter", status=1)
    assert "peft needs a base that transformers opens" in refusal and not Path("out").exists()


def open_in_peft(folder):
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype="float32")


def save_with_peft(model, folder="adapter", **options):
    """Returns the logits, with noise on every weight that peft trains."""
    from peft import LoraConfig, get_peft_model

    model.name_or_path = model.config.name_or_path = "base"
    model = get_peft_model(model, LoraConfig(**{"r": 2, "lora_alpha": 3, "task_type": "CAUSAL_LM"} | options))
    sharpen(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    model.save_pretrained(folder)
    return logits(model)


@pytest.mark.hub
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_opens_our_adapter(family, number):
    save_base(family, number=number)
    export_adapter(save_run("base", "run.ckpt"), "out")
    assert_same_logits(logits(open_in_peft("out")), logits("run.ckpt"))


@pytest.mark.hub
@pytest.mark.parametrize(("family", "targets"), [("qwen3_5_text", "attn.gate_proj"), ("gpt_oss", "blocks.1.*.up_proj")])
def test_peft_opens_an_adapter_on_a_part_of_its_fused_weight(family, targets):
    save_base(family)
    export_adapter(save_run(save_run("base", "first.ckpt", targets=targets), "run.ckpt", targets=targets), "out")
    assert_same_logits(logits(open_in_peft("out")), logits("run.ckpt"))


@pytest.mark.hub
@pytest.mark.parametrize("family", FAMILIES)
def test_we_open_the_adapter_of_peft(family):
    model = save_base(family)
    kinds = torch.nn.Linear | transformers.Conv1D
    modules = [name for name, module in model.named_modules() if isinstance(module, kinds) and name != "lm_head"]
    modules = [name for name in modules if not name.endswith("mixer.out_proj")]  # which peft refuses
    stacks = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    wanted = save_with_peft(model, target_modules=modules, target_parameters=stacks)
    assert_same_logits(logits("adapter"), wanted)


@pytest.mark.hub
def test_a_run_on_top_of_an_adapter_with_trained_biases_goes_back_to_peft():
    save_with_peft(save_base("gpt2"), bias="all", use_rslora=True)
    export_adapter(save_run("adapter", "run.ckpt", targets="attn"), "out")
    assert_same_logits(logits(open_in_peft("out")), logits("run.ckpt"))
    assert_same_logits(logits("out"), logits("run.ckpt"))


@pytest.mark.hub
def test_an_adapter_of_a_multimodal_model_and_a_run_on_top_of_it():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config("gemma3_text", final_logit_softcapping=None, tie_word_embeddings=True)
    model = save_random(transformers.Gemma3Config(text_config=text, vision_config=vision), "base")
    wanted = save_with_peft(model, target_modules=["q_proj", "down_proj"])
    assert_same_logits(logits("adapter"), wanted)
    export_adapter(save_run("adapter", "run.ckpt"), "out")
    assert_same_logits(logits(open_in_peft("out")), logits("run.ckpt"))


@pytest.mark.hub
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("n_tokens", [257, 260, 264])
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.self_attn.q_proj": 7}},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "bias": "all"},
        {"layers_to_transform": [1], "layers_pattern": "layers", "bias": "lora_only", "init_lora_weights": "mica"},
        {"target_modules": r".*\.0\.mlp\..*_proj", "modules_to_save": ["norm"], "init_lora_weights": "nora"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"trainable_token_indices": [97, 3]},
        {"trainable_token_indices": {"lm_head": [5]}},
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}},
    ],
    ids=str,
)
def test_each_option_acts_as_in_peft(options, n_tokens, is_tied):
    model = save_base(vocab_size=260, tie_word_embeddings=is_tied, attention_bias=True)
    model.resize_token_embeddings(n_tokens, mean_resizing=False)
    wanted = save_with_peft(model, **options)
    if n_tokens == 264 and not is_tied and options.get("target_modules") in (["embed_tokens"], ["lm_head"]):
        with pytest.raises(ZooError, match="needs 264 rows"):  # peft saves only the one that it adapts
            zoo.load("adapter")
        return
    assert_same_logits(logits("adapter"), wanted)
    assert load_description("adapter")[0] == description_of(zoo.load("adapter")[0])


@pytest.mark.hub
def test_a_chat_run_and_a_run_on_top_of_it_go_to_peft(zoo_command):
    turns = [[{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"{n}!"}] for n in range(20)]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in turns))
    fit = ["fit", f"--config={ROOT}/configs/chat.yaml", "--data.path=chat.jsonl", "--data.seq_len=64"]
    fit += ["--trainer.max_steps=2", "--model.warmup_steps=0", "--data.special_tokens=[<tool>]"]
    zoo_command(*fit, "--trainer.default_root_dir=first")
    zoo_command(*fit, "--trainer.default_root_dir=second", "--model.pretrained=first")
    for run, rank in (("first", 8), ("second", 16)):
        assert "for HuggingFaceTB/SmolLM2-135M-Instruct@" in zoo_command("export", run, f"{run}-out", "--adapter")
        assert (options_in(f"{run}-out")["r"], options_in(f"{run}-out")["lora_alpha"]) == (rank, 2 * rank)
        tokenizer = transformers.AutoTokenizer.from_pretrained(f"{run}-out")
        text = tokenizer.apply_chat_template(turns[0], tokenize=False) + "<tool>"
        tokens, (net, ours) = tokenizer(text, return_tensors="pt").input_ids, zoo.load(run)
        assert tokens[0].tolist() == ours.encode(text, special_tokens=True)
        assert_same_logits(logits(open_in_peft(f"{run}-out"), tokens), net(tokens))
        assert_same_logits(logits(f"{run}-out", tokens), net(tokens))
