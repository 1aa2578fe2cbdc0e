"""The role that every objective fills."""

from typing import Self

from torch import Tensor, nn

from zoo.batch import Batch
from zoo.components.roles import Decoder, accepts
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError
from zoo.objectives.reference import Reference
from zoo.registry import Component


class Objective(Component, nn.Module):
    """`forward(net, batch)` gives named losses, each a sum over the batch. Training lowers their total.

    One is `train_loss`, the figure that a run reports. Detach it to leave it out of the gradient.
    A frozen `Decoder` among its modules is a teacher: it stays in eval mode, and checkpoints leave it out.
    """

    sizes = ("d_model", "vocab_size")
    reads_pairs = False  # whether a batch's rows alternate between a chosen answer and its rejected one
    uses_reference = False  # whether it is given `reference`, the model as it was when training began
    reference: Reference

    def __init__(self, d_model: int = 0, vocab_size: int = 0) -> None:
        super().__init__()

    def pinned_sources(self) -> dict[str, str]:
        """For each option that names a teacher, its absolute path or hub commit. A run stores that in its place."""
        return {}

    def require_suitable(self, tokenizer: Tokenizer | None, seq_len: int) -> None:
        """Refuse data that this objective cannot use, before training starts."""

    def divisors(self, batch: Batch) -> dict[str, Tensor | int]:
        """What a loss or validation figure is divided by, such as rows or pairs, if not by the target tokens.

        These counts are summed over the whole global batch. `val_loss` has that of `train_loss` unless it is named.
        """
        return {}

    def validate(self, net: Decoder, batch: Batch) -> dict[str, Tensor]:
        """Named sums over a validation batch. One is `val_loss`, which decides the best checkpoint."""
        return {"val_loss": self(net, batch)["train_loss"]}

    def teachers(self) -> dict[str, Decoder]:
        decoders = {name: module for name, module in self.named_modules() if isinstance(module, Decoder)}
        return {name: net for name, net in decoders.items() if not any(p.requires_grad for p in net.parameters())}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for teacher in self.teachers().values():
            teacher.eval()
        return self

    @staticmethod
    def hidden(net: Decoder, batch: Batch) -> Tensor:
        """What the head would read, (B, T, d_model). `net.head.summed(hidden, targets)` is the cross-entropy."""
        if not accepts(net, "hidden"):
            raise ZooError(f"This objective needs {type(net).__name__}.forward to take `hidden`, as a GPT's does.")
        return net(batch.tokens, hidden=True, **batch.masks)


def cross_entropy(net: Decoder, batch: Batch) -> Tensor:
    """The mean over the batch's targets."""
    return net(batch.tokens, targets=batch.targets, **batch.masks)
