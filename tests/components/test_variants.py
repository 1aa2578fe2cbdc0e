"""The parts that no dense family's test reaches, against transformers or against their formulas."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import zoo
from tests.helpers import sharpen
from zoo.components import head
from zoo.io.families import llama
from zoo.io.families.table import flatten, interleave
from zoo.models.cost import flops_per_token

SIZES = {"vocab_size": 8, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 8}


@torch.no_grad()
def assert_same_attention(ours, table, config, layer=1, **rotary):
    """Give our attention the weights of one of theirs, and feed it what that one reads."""
    model = sharpen(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    theirs, seen = model.layers[layer].self_attn, []
    theirs.register_forward_hook(lambda _, args, kwargs, out: seen.append((kwargs, out[0])), with_kwargs=True)
    model(inputs_embeds=torch.randn(2, 9, 32), use_cache=False)
    views = flatten(table)
    assert views.keys() == theirs.state_dict().keys()
    for name, view in views.items():
        view.copy_(theirs.state_dict()[name])
    x, wanted = seen[0][0]["hidden_states"], seen[0][1]
    context = zoo.Context.of(x, encoding=zoo.RotaryPositions(32, 9, **rotary))
    context.layer = layer
    torch.testing.assert_close(ours(x, context), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("n_kv_heads", [2, 4])
def test_differential_attention(n_kv_heads):
    ours = zoo.DifferentialAttention(32, 4, n_kv_heads=n_kv_heads)
    lambdas = {name: value for name, value in ours.named_parameters() if name.startswith("lambda")}
    config = transformers.DiffLlamaConfig(**SIZES, num_key_value_heads=n_kv_heads)
    assert_same_attention(ours, llama.attention_table(ours) | lambdas, config)


def test_sinks():
    ours = zoo.SinkAttention(32, 4, n_kv_heads=2, head_dim=6, bias=True)
    plain = {"rope_type": "default", "rope_theta": 10_000.0}
    config = transformers.GptOssConfig(**SIZES, num_key_value_heads=2, head_dim=6, rope_parameters=plain, num_experts=4)
    assert_same_attention(ours, llama.attention_table(ours) | {"sinks": ours.sinks}, config)


def test_the_output_gate():
    ours = zoo.OutputGateAttention(32, 4, n_kv_heads=2, head_norm=zoo.ZeroCenteredRMSNorm, bias=True)
    q_and_gate = interleave(llama.qkv(ours)[0], ours.gate_proj.state_dict(), groups=4)
    options = {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1], "attention_bias": True}
    config = transformers.Qwen3NextConfig(**SIZES, head_dim=8, **options)
    assert_same_attention(ours, llama.attention_table(ours) | {"q_proj": q_and_gate}, config, share=0.25)


@pytest.mark.parametrize(("q_rank", "interleaved"), [(None, True), (10, False)])
def test_latent_attention(q_rank, interleaved):
    sizes = {"kv_rank": 12, "q_rank": q_rank, "head_dim": 6, "rotary_dim": 4, "v_dim": 5}
    ours = zoo.LatentAttention(32, 4, **sizes, interleaved=interleaved, norm=partial(zoo.RMSNorm, eps=1e-6))
    table = {
        "q_a_proj": ours.q_down_proj,
        "q_a_layernorm": ours.q_norm,
        "q_b_proj" if q_rank else "q_proj": ours.q_proj,
    }
    table |= {"kv_a_proj_with_mqa": ours.kv_down_proj, "kv_a_layernorm": ours.kv_norm, "kv_b_proj": ours.kv_up_proj}
    names = ["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    their_sizes = dict(zip(names, sizes.values(), strict=True))
    config = transformers.DeepseekV3Config(**SIZES, **their_sizes, num_key_value_heads=4, rope_interleave=interleaved)
    assert_same_attention(ours, table | {"o_proj": ours.out_proj}, config)

    x, cache = torch.randn(1, 7, 32), zoo.KVCache(7)
    ours(x, zoo.Context.of(x, cache=cache))
    assert cache.nbytes == 7 * (12 + 4) * 4  # the latent and one rotated key


@pytest.mark.parametrize("n_heads", [1, 4, 6, 12])
def test_alibi_has_blooms_slopes(n_heads):
    q, k, v = torch.randn(3, 1, n_heads, 7, 4)
    bias = build_alibi_tensor(torch.ones(1, 7), n_heads, torch.float32) + torch.full((7, 7), -torch.inf).triu(1)
    got = zoo.attend(q, k, v, zoo.Context.of(torch.zeros(1, 7), encoding=zoo.ALiBiPositions(4, 7)))
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, k, v, bias))


@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_scaled_head_keeps_no_logits_for_the_backward_pass(cap, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 5 * 101)
    net, tokens = sharpen(zoo.GPT(101, 8, 2, 1, 16, logit_scale=0.7, logit_cap=cap)), torch.randint(101, (2, 16))
    tokens, targets, kept = tokens, tokens.roll(1, 1).masked_fill(tokens < 20, -100), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        loss = net(tokens, targets)
    assert kept and not any(shape[-1:] == (101,) for shape in kept)

    logits = 0.7 * net(tokens, hidden=True) @ net.head.weight.T
    wanted = F.cross_entropy((cap * (logits / cap).tanh() if cap else logits).mT, targets)
    torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(one, list(net.parameters())) for one in (loss, wanted)))


def test_a_mixer_block_is_the_plain_block_without_its_mlp():
    plain, alone, x = sharpen(zoo.TransformerDecoderBlock(8, 2, 8)), zoo.MixerBlock(8, 2, 8), torch.randn(2, 5, 8)
    assert not alone.load_state_dict(plain.state_dict(), strict=False).missing_keys
    for weight in plain.mlp.parameters():
        weight.detach().zero_()
    torch.testing.assert_close(alone(x), plain(x))


@pytest.mark.parametrize("attn", [zoo.OutputGateAttention, partial(zoo.LatentAttention, q_rank=16, v_dim=4)])
def test_only_the_output_projection_starts_at_zero(attn):
    net = zoo.GPT(8, 16, 4, 1, 8, block=partial(zoo.TransformerDecoderBlock, attn=attn), init="zero")
    assert [name for name, value in net.blocks[0].attn.named_parameters() if not value.any()] == ["out_proj.weight"]


@pytest.mark.parametrize(
    ("attn", "per_key", "n_keys"),
    [
        (zoo.GroupedQueryAttention, 4 * 16, 100),
        (partial(zoo.SinkAttention, head_dim=8, window=10), 4 * 32, 10),
        (zoo.DifferentialAttention, 6 * 16, 100),
        (partial(zoo.LatentAttention, rotary_dim=2, v_dim=3), 2 * 4 * (4 + 2 + 3), 100),
    ],
)
def test_flops_follow_the_heads_and_the_window(attn, per_key, n_keys):
    net = zoo.GPT(8, 16, 4, 1, 8, block=partial(zoo.TransformerDecoderBlock, attn=attn))
    assert flops_per_token(net, 100) - flops_per_token(net, 1) == 3 * per_key * (n_keys - 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zoo.GroupedQueryAttention(8, 2, qk_norm=True, head_norm=zoo.RMSNorm), "only one"),
        (lambda: zoo.FullNormAttention(8, 2, qk_norm=True), "its own norm"),
        (lambda: zoo.DifferentialAttention(6, 3), "even, not 3"),
        (lambda: zoo.LatentAttention(8, 2, rotary_dim=3), "rotary_dim"),
        (lambda: zoo.SinkAttention(8, 2, softcap=0.0), "softcap"),
        (lambda: zoo.YaRNRotaryPositions(8, 8, beta_fast=0.5), "beta_fast"),
        (lambda: zoo.GPT(8, logit_cap=-1.0), "logit_cap"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()
