"""A GPT-2 in plain PyTorch, with none of zoo's code: the model of both training baselines."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, gelu: str) -> None:
        super().__init__()
        self.heads, self.gelu = heads, gelu
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=bias), nn.LayerNorm(width, bias=bias)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, 2))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate=self.gelu))


class PlainGPT(nn.Module):
    def __init__(
        self, vocab_size: int, width: int, heads: int, depth: int, context: int, bias: bool, gelu: str = "none"
    ) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(
            *(Layer(width, heads, bias, gelu) for _ in range(depth)), nn.LayerNorm(width, bias=bias)
        )
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02 / (2 * depth) ** 0.5 if ".mix." in name or ".down." in name else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of (B, T + 1) tokens."""
        x = self.layers(self.words(windows[:, :-1]) + self.places.weight[: windows.size(1) - 1])
        return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), windows[:, 1:].flatten())

    def adamw(self, lr: float, betas: tuple[float, float]) -> torch.optim.AdamW:
        matrices, vectors = ([weight for weight in self.parameters() if weight.dim() == n] for n in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr, betas, fused=self.words.weight.is_cuda or None)
