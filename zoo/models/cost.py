"""What a model costs to run."""

from torch import nn

from zoo.components.experts import MixtureOfExperts
from zoo.components.roles import Attention
from zoo.models.gpt import GPT
from zoo.registry import Part


def parameter_counts(net: nn.Module) -> tuple[int, int]:
    """All parameters, and the active ones: all but those of the experts that a token leaves unused."""
    total = sum(parameter.numel() for parameter in net.parameters())
    return total, total - sum(part.idle_parameters() for part in net.modules() if isinstance(part, MixtureOfExperts))


def flops_per_token(net: nn.Module, seq_len: int) -> float:
    """Forward and backward, counted as in the PaLM paper: 6 per weight, and attention as if it had no mask.

    A part that implements `flops` is taken at its word.
    """
    if not isinstance(net, GPT):
        return 3 * forward_flops(net, seq_len, d_model=0)
    d_model = net.embedding.embedding_dim
    return 3 * sum(forward_flops(module, seq_len, d_model) for module in (*net.layers(), net.head))


def forward_flops(module: nn.Module, seq_len: int, d_model: int) -> float:
    if isinstance(module, Part) and (stated := module.flops(seq_len)) is not None:
        return stated
    own = 2 * sum(parameter.numel() for parameter in module.parameters(recurse=False))
    scores = 4 * d_model * seq_len if isinstance(module, Attention) else 0
    return own + scores + sum(forward_flops(child, seq_len, d_model) for child in module.children())
