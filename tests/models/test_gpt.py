import copy
from functools import partial

import pytest
import torch
from torch import nn

import zoo
from tests.helpers import sharpen
from zoo.components.roles import description_of
from zoo.models.build import skeleton, weight_bytes

small = partial(zoo.GPT, 20, 16, 2, 4, 12)
windowed = partial(zoo.TransformerDecoderBlock, attn=partial(zoo.GroupedQueryAttention, window=3))


def test_the_loss_is_the_cross_entropy_of_the_logits():
    net, tokens, targets = sharpen(small()), torch.randint(20, (2, 9)), torch.randint(20, (2, 9))
    torch.testing.assert_close(net(tokens, targets=targets), nn.functional.cross_entropy(net(tokens).mT, targets))
    torch.testing.assert_close(net(tokens, last_only=True), net(tokens)[:, -1:])


def test_state_dict_keys_are_pinned():
    llama = partial(zoo.TransformerDecoderBlock, norm=zoo.RMSNorm, attn=zoo.GroupedQueryAttention, mlp=zoo.SwiGLU)
    names = ["ln1", "attn.qkv_proj", "attn.out_proj", "ln2", "mlp.gate_up_proj", "mlp.down_proj"]
    assert list(zoo.GPT(8, 8, 2, 1, 8, block=llama).state_dict()) == [
        "embedding.weight",
        "positions.table.weight",
        *(f"blocks.0.{name}.weight" for name in names),
        "norm.weight",
        "norm.bias",
        "head.weight",
    ]


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_is_tied_or_not(tied):
    net = copy.deepcopy(small(tie_head=tied))
    assert (net.head.weight is net.embedding.weight) == tied


def test_a_pattern_of_blocks_repeats_and_shares_no_weights():
    net = zoo.GPT(20, 16, 2, 8, 12, blocks=[windowed] * 3 + [zoo.TransformerDecoderBlock])
    assert [getattr(block.attn, "window", None) for block in net.blocks] == [3, 3, 3, None] * 2
    assert len(list(net.blocks.parameters())) == len(net.blocks.state_dict())


def test_a_looped_model_equals_its_blocks_written_out():
    looped, unrolled = sharpen(zoo.LoopedGPT(20, 16, 2, 2, 12, n_loops=2)), small()
    weights = looped.state_dict()
    again = {f"blocks.{int(key[7]) + 2}{key[8:]}": value for key, value in weights.items() if key.startswith("blocks.")}
    unrolled.load_state_dict(weights | again)
    tokens = torch.randint(20, (2, 9))
    torch.testing.assert_close(looped(tokens), unrolled(tokens))
    assert description_of(looped)["init_args"]["vocab_size"] == 20


def test_an_ngram_has_one_row_that_later_releases_must_keep():
    net, tokens = (
        zoo.NGramGPT(20, 1, 1, 1, 12, positions=zoo.NoPositions, ngram_rows=1000),
        torch.tensor([[3, 5, 3, 5]]),
    )
    rows = []
    net.ngrams.register_forward_hook(lambda module, args, output: rows.append(args[0][:, 0].tolist()))
    net(tokens)
    [[pairs, triples]] = rows
    assert pairs[1] == pairs[3] and len({*pairs, *triples}) == 7
    assert (pairs, triples) == ([815, 841, 833, 841], [1636, 1186, 1984, 1204])


def test_activation_checkpointing_changes_no_gradient():
    results, tokens = [], torch.randint(20, (2, 9))
    for recompute in (False, True):
        torch.manual_seed(0)
        net, calls = small(dropout=0.2, positions=zoo.RotaryPositions, activation_checkpointing=recompute), []
        net.blocks[0].attn.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        results.append(torch.autograd.grad(net(tokens, targets=tokens), list(net.parameters())))
        assert len(calls) == 1 + recompute
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_dropout_reaches_the_blocks_in_training_only():
    net, x = small(dropout=0.5), torch.randn(1, 4, 16)
    assert not torch.equal(net.blocks[0](x), net.blocks[0](x))
    assert torch.equal(net.eval().blocks[0](x), net.blocks[0](x))


def test_initial_weights():
    net = zoo.GPT(300, 128, 2, 8, 8)
    assert net.blocks[0].mlp[0].weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert net.blocks[0].mlp[2].weight.std().item() == pytest.approx(0.005, rel=0.05)
    net, x = small(init="zero", tie_head=False), torch.randn(1, 4, 16)
    assert torch.equal(net.blocks[0](x), x) and not net.head.weight.any()


class TableMLP(zoo.MLP):
    def __init__(self, d_model, d_ff):
        super().__init__(d_model, d_ff)
        self.table, self.bag = nn.Embedding(100, d_model), nn.EmbeddingBag(100, d_model)


class TableGPT(zoo.GPT):
    keeps_init = ("kept",)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.table, self.kept, self.own = (nn.Embedding(100, 64, padding_idx=0) for _ in range(3))
        self.blocks[0].late = nn.ModuleList([nn.Embedding(100, 64)])
        self.frozen = nn.Embedding.from_pretrained(torch.randn(100, 64))
        nn.init.normal_(self.own.weight, std=0.3)


@pytest.mark.parametrize(
    ("init", "tie_head", "std"),
    [("gpt2", True, 0.02), ("gpt2", False, 0.02), ("zero", True, 0.125), ("torch", True, 0.125), ("zero", False, 1)],
)
def test_every_table_starts_at_the_scale_of_the_token_embeddings(init, tie_head, std):
    block = partial(zoo.TransformerDecoderBlock, mlp=TableMLP)
    net = TableGPT(100, 64, 2, 1, 100, block=block, init=init, tie_head=tie_head)
    [block] = net.blocks
    for table in (net.embedding, net.positions.table, net.table, block.late[0], block.mlp.table, block.mlp.bag):
        assert table.weight.std().item() == pytest.approx(std, rel=0.05)
    assert not net.table.weight[0].any()
    assert [table.weight.std().item() for table in (net.kept, net.frozen, net.own)] == pytest.approx([1, 1, 0.3], 0.05)


def test_what_a_subclass_does_to_a_table_stands():
    class Rescales(TableGPT):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            nn.init.normal_(self.embedding.weight)
            self.table.weight.data *= 0.1

    net = Rescales(100, 64)
    assert [table.weight.std().item() for table in (net.embedding, net.table)] == pytest.approx([1, 0.1], rel=0.05)


def test_a_weight_that_a_part_zeroed_stays_zero():
    def quiet_mlp(d_model, d_ff):
        mlp = zoo.MLP(d_model, d_ff)
        nn.init.zeros_(mlp[2].weight)
        return mlp

    assert not small(block=partial(zoo.TransformerDecoderBlock, mlp=quiet_mlp)).blocks[0].mlp[2].weight.any()


@pytest.mark.slow
def test_the_whole_model_compiles_and_exports():
    net, tokens = sharpen(small(block=windowed, positions=zoo.RotaryPositions)), torch.randint(20, (2, 9))
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(tokens, tokens), net(tokens, tokens))
    exported = torch.export.export(net, (tokens,), dynamic_shapes=({1: torch.export.Dim("T", max=12)},)).module()
    torch.testing.assert_close(exported(tokens[:, :5]), net(tokens[:, :5]))


@pytest.mark.slow
def test_a_deep_model_is_weighed_without_building_it():
    description = description_of(small())
    description["init_args"]["n_layers"] = 1100
    assert weight_bytes(description) == sum(weight.nbytes for weight in skeleton(description).parameters())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: small()(torch.zeros(1, 13, dtype=torch.int64)), "13 tokens.* 12"),
        (lambda: small()(torch.zeros(5, dtype=torch.int64)), r"\(B, T\).*\(5,\)"),
        (lambda: small()(torch.zeros(1, 5).long(), targets=torch.zeros(1, 4).long()), r"\(1, 5\).*\(1, 4\)"),
        (lambda: small(dropout=1.0), "dropout"),
        (lambda: small(block=windowed, blocks=[windowed]), "only one"),
        (lambda: zoo.GPT(20, 6, 2, positions=zoo.RotaryPositions)(torch.zeros(1, 1).long()), "even head size, not 3"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
