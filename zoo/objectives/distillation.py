"""Learning from another model's predictions."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.batch import IGNORE, Batch
from zoo.components.head import summed_cross_entropy
from zoo.components.roles import Decoder
from zoo.data.tokenizers import Tokenizer
from zoo.errors import ZooError, require_positive, require_share
from zoo.io.loading import load
from zoo.models.gpt import GPT
from zoo.objectives.next_token import next_token_loss
from zoo.objectives.objective import Objective
from zoo.registry import register


@register
class Distillation(Objective):
    """Blends the cross-entropy with the divergence from a teacher's predictions.

    From "Distilling the Knowledge in a Neural Network" (Hinton et al., 2015).

    Args:
        teacher: A run or a pretrained model with the data's tokenizer.
        weight: The teacher's share of the loss. At 1, the model follows the teacher alone.
        temperature: Both models' logits are divided by it for the divergence.
        teacher_dtype: The dtype of the teacher's weights.
    """

    def __init__(
        self,
        d_model: int,
        vocab_size: int,
        *,
        teacher: str = "",
        weight: float = 0.5,
        temperature: float = 1.0,
        teacher_dtype: Literal["float32", "bfloat16"] = "float32",
    ) -> None:
        super().__init__()
        require_share(weight=weight)
        require_positive(temperature=temperature)
        if not teacher:
            raise ZooError("Distillation needs a teacher. Name a run or a model with --model.objective.teacher.")
        net, self._tokenizer = load(teacher, dtype=teacher_dtype)
        self.teacher: Any = net.requires_grad_(False)
        self.weight, self.temperature = weight, temperature

    def pinned_sources(self) -> dict[str, str]:
        return {"teacher": self.teacher.source.location}

    def require_suitable(self, tokenizer: Tokenizer | None, seq_len: int) -> None:
        if tokenizer is not None and not _vocabulary(tokenizer) <= _vocabulary(self._tokenizer):
            raise ZooError(
                "The teacher has another tokenizer than the data, so its token ids mean something else.\n"
                "Set data.tokenizer to the teacher's hub name, or to the tokenizer.json of its export."
            )
        if seq_len > self.teacher.context_length:
            raise ZooError(f"data.seq_len ({seq_len}) exceeds the teacher's context ({self.teacher.context_length}).")

    def forward(self, net: GPT, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            teachers_hidden = self.hidden(self.teacher, batch)
        plain, divergence = net.head.summed(self.hidden(net, batch), batch.targets, self._losses, teachers_hidden)
        # train_loss shows the whole cross-entropy, and has only its share of the gradient.
        return {"train_loss": plain.lerp(plain.detach(), self.weight), "teacher_loss": self.weight * divergence}

    def validate(self, net: Decoder, batch: Batch) -> dict[str, Tensor]:
        return {"val_loss": next_token_loss(net, batch)}

    def _losses(self, logits: Tensor, targets: Tensor, teachers_hidden: Tensor) -> Tensor:
        """For a chunk of the positions. Either head may have more rows than the other."""
        theirs = (self.teacher.head(teachers_hidden)[:, : logits.size(1)].float() / self.temperature).log_softmax(1)
        ours = (logits / self.temperature).log_softmax(1)[:, : theirs.size(1)]
        divergences = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1) * (targets != IGNORE)
        return torch.stack([summed_cross_entropy(logits, targets), divergences.sum() * self.temperature**2])


def _vocabulary(tokenizer: Tokenizer) -> set[tuple[str, int]]:
    return set(tokenizer.as_library().get_vocab().items())
