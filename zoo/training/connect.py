"""The one place where a model, its source of batches and the trainer learn of each other."""

from typing import TYPE_CHECKING

from lightning import Trainer

from zoo.data.tokenizers import first_token
from zoo.errors import ZooError
from zoo.training.score import Score
from zoo.training.source import BatchSource

if TYPE_CHECKING:
    from zoo.training.module import LanguageModel


def connect(model: "LanguageModel", source: BatchSource, trainer: Trainer, training: bool) -> None:
    """The source takes its default length from the net. Then it gives the accumulation and the tokenizer."""
    net = model.net
    source.fit_to(net, training)
    if training:
        if trainer.max_steps < 1:
            raise ZooError("Set the Trainer's max_steps: the schedule needs the length of the run.")
        _, trainer.accumulate_grad_batches = source.divide(trainer.world_size)
        net.is_pretrained = True
    model.tokenizer, model.score = source.tokenizer, Score(source.validation_sets())
    if source.tokenizer is not None:
        net.used_vocab_size, net.start_token = source.tokenizer.vocab_size, first_token(source.tokenizer)
