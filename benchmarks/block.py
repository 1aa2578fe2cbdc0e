"""The default block against the plain `nn.MultiheadAttention` block: forward and backward in fp32."""

from statistics import geometric_mean

import torch
from torch import Tensor, nn

import zoo
from benchmarks.table import Row, show
from benchmarks.timing import median_seconds

# (d_model, heads, batch, length): timed rounds
SHAPES = {(128, 4, 12, 64): 100, (384, 6, 8, 256): 15, (768, 12, 2, 1024): 7, (256, 4, 1, 4096): 7}


class PlainBlock(nn.Module):
    def __init__(self, d_model: int, n_heads: int, length: int) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(d_model)
        self.attn = nn.MultiheadAttention(d_model, n_heads, batch_first=True)
        self.ln2 = nn.LayerNorm(d_model)
        self.mlp = nn.Sequential(nn.Linear(d_model, 4 * d_model), nn.GELU(), nn.Linear(4 * d_model, d_model))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, x: Tensor) -> Tensor:
        h = self.ln1(x)
        x = x + self.attn(h, h, h, attn_mask=self.mask, need_weights=False)[0]
        return x + self.mlp(self.ln2(x))


def compare(d_model: int, n_heads: int, batch: int, length: int, rounds: int) -> list[float]:
    """Seconds per step of our block and of the plain one."""
    torch.manual_seed(0)
    ours, plain = zoo.TransformerDecoderBlock(d_model, n_heads, 4 * d_model), PlainBlock(d_model, n_heads, length)
    ours.load_state_dict(plain.state_dict())
    x, upstream = torch.randn(batch, length, d_model, requires_grad=True), torch.randn(batch, length, d_model)

    def step(block: nn.Module) -> list[Tensor]:
        y = block(x)
        return [y, *torch.autograd.grad(y, [x, *block.parameters()], upstream)]

    for got, wanted in zip(step(ours), step(plain), strict=True):  # this is also the warm-up
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())
    return median_seconds([lambda: step(ours), lambda: step(plain)], rounds)


def measure() -> list[Row]:
    rows, ratios = [], []
    for shape, rounds in SHAPES.items():
        ours, plain = compare(*shape, rounds)
        ratios.append(plain / ours)
        name = "Block: width {}, {} heads, batch {}, length {}".format(*shape)
        rows.append(Row(name, f"{ours * 1e3:.1f} ms", f"{plain * 1e3:.1f} ms", f"{ratios[-1]:.2f}x"))
    return [*rows, Row("Block: geometric mean", "", "", f"{geometric_mean(ratios):.2f}x")]


if __name__ == "__main__":
    show(measure())
