import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from tests.helpers import sharpen
from tests.io.test_gallery import preset_of
from zoo.cli.architecture import describe_net, with_vocabulary
from zoo.cli.settings import Settings
from zoo.errors import ZooError
from zoo.io.families import FAMILIES
from zoo.kernels.linear import Linear
from zoo.models.build import build, require_matches_description
from zoo.models.lora import LoRA, adapt_rows, adapters, add_adapters, is_of_adapter, merge_adapters, projections
from zoo.models.vocabulary import grow_vocabulary

TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))


def small(**options):
    return sharpen(zoo.GPT(64, 16, 2, 2, 16, **options))


def adapted(base, **options):
    """A copy whose adapters have noise on them, as after training."""
    net = copy.deepcopy(base)
    add_adapters(net, LoRA(rank=2, scale=1.5, **options))
    for _, _, adapter in adapters(net):
        nn.init.normal_(adapter.B, std=0.1)
    return net


def assert_acts_as_merged(base):
    """In its logits, and in its gradients, which follow from those of the merged weights by the chain rule."""
    net = adapted(base)
    base = copy.deepcopy(net)
    merge_adapters(base)
    torch.testing.assert_close(net(TOKENS), base(TOKENS), rtol=1e-3, atol=1e-4)
    for model in (net, base):
        with zoo.collect():
            model.train()(TOKENS, TOKENS.roll(1)).backward()
    for name in projections(base):
        adapter, grad = net.get_submodule(f"{name}_lora"), base.get_parameter(name).grad
        torch.testing.assert_close(adapter.A.grad, 1.5 * adapter.B.mT @ grad, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(adapter.B.grad, 1.5 * grad @ adapter.A.mT, rtol=1e-3, atol=1e-4)
    assert all((weight.grad is not None) == is_of_adapter(name) for name, weight in net.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_projection_of_a_family_is_adapted(family):
    base = sharpen(build(with_vocabulary(describe_net(Settings(["--config", preset_of(family)])), 64)))
    matrices = {name for name, weight in base.blocks.named_parameters("blocks") if weight.dim() > 1}
    others = matrices - set(projections(base))
    assert all(any(word in name for word in ("router", "shared_gate", "conv.", "bias")) for name in others), others

    fresh = copy.deepcopy(base)
    add_adapters(fresh, LoRA())
    assert torch.equal(fresh(TOKENS), base(TOKENS))
    assert fresh.state_dict().keys() > base.state_dict().keys()
    assert_acts_as_merged(base)


class ReadsItsWeight(zoo.FeedForward):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up = Linear(d_model, d_ff, bias=False)

    def forward(self, x):
        return F.linear(self.up(x).relu(), self.up.weight.T)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_part_that_reads_its_weight_sees_the_adapter(recompute):
    block = partial(zoo.TransformerDecoderBlock, mlp=ReadsItsWeight)
    assert_acts_as_merged(small(block=block, activation_checkpointing=recompute))


def test_a_frozen_head_takes_its_loss_in_chunks(monkeypatch):
    monkeypatch.setitem(zoo.components.head._CHUNK_LOGITS, "cpu", 5 * 64)
    assert_acts_as_merged(small())


@pytest.mark.parametrize("chunk", [5, 500])
@pytest.mark.parametrize("options", [{}, {"tie_head": False, "embedding_scale": 2.0, "logit_cap": 5.0}])
def test_rows_of_tokens_act_and_learn_as_the_merged_ones(options, chunk, monkeypatch):
    monkeypatch.setitem(zoo.components.head._CHUNK_LOGITS, "cpu", chunk * 64)
    base, rows = small(**options), TOKENS[0, :2].tolist()
    net = copy.deepcopy(base).requires_grad_(False)
    adapt_rows(net, rows[:1])
    assert torch.equal(net(TOKENS), base(TOKENS))
    updates = [weight for weight in net.parameters() if weight.requires_grad]
    assert len(updates) == (2 if options else 1)
    for update in updates:
        nn.init.normal_(update)
    logits = net(TOKENS)
    adapt_rows(net, rows[::-1])  # the first keeps its update
    torch.testing.assert_close(net(TOKENS), logits)
    require_matches_description(net)

    merged = copy.deepcopy(net)
    merge_adapters(merged)
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert (merged.head.weight != base.head.weight).any(1).nonzero().flatten().tolist() == rows[:1]
    torch.testing.assert_close(merged(TOKENS), logits)
    for model in (net, merged):
        model(TOKENS, TOKENS.roll(1)).backward()
    for name in ("embedding", "head"):
        wanted = getattr(merged, name).weight.grad[rows[::-1]]
        torch.testing.assert_close(getattr(net, name).weight_lora.rows.grad, wanted)


@pytest.mark.parametrize("tie_head", [True, False])
def test_a_new_token_has_the_mean_logit_and_leaves_the_others_alone(tie_head):
    net = small(tie_head=tie_head)
    logits = net(TOKENS)
    grow_vocabulary(net, 66)
    torch.testing.assert_close(net(TOKENS), torch.cat([logits, *[logits.mean(-1, keepdim=True)] * 2], -1))
    assert (net.head.weight is net.embedding.weight) == tie_head and net.vocab_size == 66
    require_matches_description(net)


@pytest.mark.slow
def test_blocks_share_their_compiled_graphs():
    net, graphs = adapted(sharpen(zoo.GPT(64, 16, 2, 3, 16))), []
    expected = net(TOKENS)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in net.blocks:
        block.compile(fullgraph=True, backend=backend)
    torch.testing.assert_close(net(TOKENS), expected)
    assert len(graphs) == 3  # the adapted in_proj_weight; the first block, whose input has no gradient; the others
    net(TOKENS).sum().backward()
    assert all(adapter.A.grad.any() for _, _, adapter in adapters(net))
    assert isinstance(net.blocks[0].attn.in_proj_weight, nn.Parameter)


@pytest.mark.parametrize("target", ["in_proj_weight", "out_proj"])
def test_dropout_acts_in_training_alone(target):
    base = small()
    net = adapted(base, dropout=0.5, targets=[target])
    assert torch.equal(net(TOKENS), net(TOKENS))
    assert not torch.equal(net.train()(TOKENS), net(TOKENS))
    for _, _, adapter in adapters(net):  # it leaves the base's own input whole
        nn.init.zeros_(adapter.B)
    assert torch.equal(net(TOKENS), base(TOKENS))


def test_targets_are_names_or_patterns():
    def chosen(targets):
        return [key[:-7] for key in adapted(small(), targets=targets).state_dict() if key.endswith("_lora.A")]

    assert chosen("out_proj") == ["blocks.0.attn.out_proj.weight", "blocks.1.attn.out_proj.weight"]
    assert chosen(["blocks.1.mlp"]) == chosen("1.mlp.0, *1.mlp.2") == ["blocks.1.mlp.0.weight", "blocks.1.mlp.2.weight"]
    with pytest.raises(ZooError, match=r"matches 'q_proj'\. Choose from: attn\.in_proj_weight, attn\.out_proj, mlp"):
        chosen(["attn", "q_proj"])


@pytest.mark.parametrize(
    "options", [{"rank": 0}, {"rank": 2.5}, {"scale": "x"}, {"dropout": 1}, {"base_dtype": "int8"}, {"alpha": 16}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ZooError, match="lora"):
        LoRA.of(options)
