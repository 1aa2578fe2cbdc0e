"""Attentions from recent papers. Each gets padding, documents, positions and the cache from `zoo.attend`.

zoo fit --config tiny_gpt.yaml --plugin examples/attentions.py --model.net.block.attn ForgettingAttention
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class Projected(zoo.Attention):
    """Projections around `mix`, which gets queries, keys and values as (B, heads, T, head_dim)."""

    output_projections = ("out",)

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model, bias=False), nn.Linear(d_model, d_model, bias=False)

    def forward(self, x: Tensor, context: zoo.Context) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.mix(x, q, k, v, context).transpose(1, 2).flatten(2))

    def matrix_pieces(self):
        return {"qkv": 3 * self.n_heads}


@zoo.register
class SharingAttention(Projected):
    """Offers its keys and values to later layers, as in "You Only Cache Once" (Sun et al., 2024) and Gemma 4."""

    def mix(self, x, q, k, v, context):
        return zoo.attend(q, k, v, context, shared="global")


@zoo.register
class ReusingAttention(zoo.Attention):
    """Has only queries, and adds nothing to the cache. List it after a SharingAttention in `model.net.blocks`."""

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.q, self.out = nn.Linear(d_model, d_model, bias=False), nn.Linear(d_model, d_model, bias=False)

    def forward(self, x: Tensor, context: zoo.Context) -> Tensor:
        q = self.q(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        return self.out(zoo.attend(q, None, None, context, shared="global").transpose(1, 2).flatten(2))

    def matrix_pieces(self):
        return {"q": self.n_heads}


@zoo.register
class ForgettingAttention(Projected):
    """A gate at each token lowers the scores of all keys before it: "Forgetting Transformer" (Lin et al., 2025)."""

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__(d_model, n_heads)
        self.gate = nn.Linear(d_model, n_heads)

    def mix(self, x, q, k, v, context):
        log_kept = F.logsigmoid(self.gate(x).to(torch.promote_types(x.dtype, torch.float32)))
        state = context.state(lambda: log_kept.new_zeros(x.size(0), self.n_heads))
        total = zoo.recur(self.running_sum, state, [log_kept], context).transpose(1, 2)[..., None]
        return zoo.attend(q, k, v, context, query_data=total, key_data=total, bias=self.decay)

    def running_sum(self, state, log_kept):
        sums = state[:, None] + log_kept.cumsum(1)
        return sums, sums[:, -1]

    def decay(self, pairs):
        return pairs.query_data - pairs.key_data.mT


@zoo.register
class IndexedAttention(Projected):
    """A small indexer picks each query's keys, as in DeepSeek-V3.2. Here its scores train as a bias."""

    def __init__(self, d_model: int, n_heads: int, *, top_k: int = 16, d_index: int = 8) -> None:
        super().__init__(d_model, n_heads)
        self.top_k, self.indexer = top_k, nn.Linear(d_model, 2 * d_index, bias=False)

    def mix(self, x, q, k, v, context):
        queries, keys = self.indexer(x)[:, None].chunk(2, -1)
        return zoo.attend(q, k, v, context, query_data=queries, key_data=keys, bias=self.index, sees=self.best)

    def index(self, pairs):
        return pairs.query_data @ pairs.key_data.mT

    def best(self, pairs):
        scores = self.index(pairs).masked_fill(~pairs.visible, -torch.inf)
        lowest = F.pad(scores, (0, self.top_k), value=-torch.inf).topk(self.top_k).values[..., -1:]
        return scores >= lowest - 1e-5 * lowest.abs()  # equal tokens tie, whatever the rounding


@zoo.register
class BlockAttention(Projected):
    """A query sees its own block of keys and those whose mean key it matches best: MoBA (Lu et al., 2025)."""

    def __init__(self, d_model: int, n_heads: int, *, block_size: int = 8, top_k: int = 2) -> None:
        super().__init__(d_model, n_heads)
        self.block_size, self.top_k = block_size, top_k

    def mix(self, x, q, k, v, context):
        return zoo.attend(q, k, v, context, sees=self.best_blocks)

    def best_blocks(self, pairs):
        scores = (pairs.q @ pairs.k.mT).float()
        block, own = (position.clamp(min=0) // self.block_size for position in (pairs.k_position, pairs.q_position))
        is_other = (pairs.visible & (block != own)).expand_as(scores)
        block, shape = block.expand_as(scores), (*scores.shape[:3], int(block.max()) + self.top_k)
        sums, counts = (scores.new_zeros(shape).scatter_add(3, block, x * is_other) for x in (scores, 1.0))
        means = (sums / counts.clamp(min=1)).masked_fill(counts == 0, -torch.inf)
        is_chosen = means >= means.topk(self.top_k).values[..., -1:]
        return is_chosen.gather(3, block) | (block == own)


@zoo.register
class StridedAttention(Projected):
    """A query sees its latest keys, and every so many before those.

    From "Generating Long Sequences with Sparse Transformers" (Child et al., 2019).
    """

    def __init__(self, d_model: int, n_heads: int, *, stride: int = 8) -> None:
        super().__init__(d_model, n_heads)
        self.stride = stride

    def mix(self, x, q, k, v, context):
        return zoo.attend(q, k, v, context, sees=self.near_or_strided)

    def near_or_strided(self, pairs):
        distance = (pairs.q_position - pairs.k_position).abs()
        return (distance < self.stride) | (distance % self.stride == 0)
