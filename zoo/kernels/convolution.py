"""A short causal convolution, channel by channel, in one call of oneDNN.

Shifting and adding makes several passes over the input for each distance, and takes twice as long in training.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.chunks import no_autocast
from zoo.kernels.linear import eager_on_cpu

_MIN_VALUES = 2**15  # below this, the call costs more than it saves


def suits(x: Tensor, weight: Tensor) -> bool:
    if not (x.is_cpu and weight.dtype is torch.float32 and x.dtype is not torch.float64):
        return False
    with no_autocast(x):
        is_eager = eager_on_cpu(x) and eager_on_cpu(weight)
    return is_eager and x.numel() >= _MIN_VALUES and bool(torch.backends.mkldnn.enabled)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From (B, T, C) to the same shape, in fp32. `weight` is (C, kernel_size), with the earliest position first."""
    channels, kernel_size = weight.shape
    padded = torch.cat([weight.new_zeros(len(x), kernel_size - 1, channels), x.float()], 1)
    image = padded[:, None].permute(0, 3, 1, 2)  # one row high, with its channels last in memory
    with no_autocast(x):
        return F.conv2d(image, weight[:, None, None], bias, groups=channels).permute(0, 2, 3, 1)[:, 0]
