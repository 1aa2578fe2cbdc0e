"""Norms over the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.components.linear import eager_on_cpu
from zoo.components.roles import Norm
from zoo.errors import require_positive
from zoo.registry import register


@register
class LayerNorm(Norm):
    """Scales each position to zero mean and unit variance.

    Args:
        gain: Whether a learned factor follows.
        bias: Whether a learned offset follows.
        eps: Added to the variance.
    """

    def __init__(self, d_model: int, *, gain: bool = True, bias: bool = True, eps: float = 1e-5) -> None:
        super().__init__()
        require_positive(eps=eps)
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(d_model)) if gain else None
        self.bias = nn.Parameter(torch.zeros(d_model)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


@register
class RMSNorm(LayerNorm):
    """Scales each position to unit root mean square.

    Args:
        gain: Whether a learned factor follows.
        bias: Whether a learned offset follows.
        eps: Added to the mean square.
    """

    def __init__(self, d_model: int, *, gain: bool = True, bias: bool = False, eps: float = 1e-5) -> None:
        super().__init__(d_model, gain=gain, bias=bias, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        x = _rms_norm(x, self.weight, self.eps)
        return x if self.bias is None else x + self.bias


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`F.rms_norm`. On a CPU that is a chain of small operators, which a single row, as in decoding, can do without."""
    inferring = not torch.is_grad_enabled() and eager_on_cpu(x, weight)
    if inferring and weight is not None and x.numel() == x.size(-1) == weight.numel():
        mean_square = torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 / x.numel()
        return torch.addcmul(x.new_zeros(1), x, weight, value=(mean_square + eps) ** -0.5)
    return F.rms_norm(x, x.shape[-1:], weight, eps)
