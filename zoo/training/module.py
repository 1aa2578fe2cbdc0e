"""The LightningModule: next-token training for any decoder."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from zoo.components.head import Head
from zoo.components.roles import Block, Decoder
from zoo.data.sampler import IGNORE, Batch
from zoo.data.store import fingerprint
from zoo.data.tokenizers import first_token
from zoo.errors import require_choice, require_positive, require_share, require_within
from zoo.io import checkpoint
from zoo.optim.groups import parameter_groups
from zoo.optim.muon import MuonAdamW
from zoo.optim.schedule import rate_factor
from zoo.optim.shards import whole
from zoo.training import internals
from zoo.training.score import Score


class LanguageModel(internals.QuickModule):
    """Trains a decoder to predict the next token of a `TextData`.

    Args:
        net: The model.
        optimizer: muon, for Muon on the blocks' matrices and AdamW on the rest, or adamw alone.
        lr: AdamW's peak rate.
        muon_lr: Muon's peak rate.
        embedding_lr: AdamW's peak rate for embeddings that are not also the head; lr by default.
        weight_decay: Decoupled decay of matrices, in proportion to their rate.
        betas: AdamW's two decay rates.
        momentum: Muon's momentum.
        warmup_steps: Steps over which the rates rise from zero.
        decay_share: The last share of the run, over which the rates fall linearly.
        final_lr_share: The share of the peak to which they fall.
        compile: Whether torch.compile is applied to each block and to the head.
    """

    def __init__(
        self,
        net: Decoder,
        *,
        optimizer: Literal["muon", "adamw"] = "muon",
        lr: float = 0.003,
        muon_lr: float = 0.02,
        embedding_lr: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
        warmup_steps: int = 10,
        decay_share: float = 0.6,
        final_lr_share: float = 0.0,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require_choice("optimizer", optimizer, ("muon", "adamw"))
        require_positive(lr=lr, muon_lr=muon_lr, embedding_lr=embedding_lr)
        require_within(0, math.inf, weight_decay=weight_decay, warmup_steps=warmup_steps)
        require_within(0, 1, momentum=momentum, **{f"betas[{i}]": beta for i, beta in enumerate(betas)})
        require_share(decay_share=decay_share, final_lr_share=final_lr_share)
        self.save_hyperparameters(ignore="net")
        self.net = net.train()
        self.origin = None if net.start_token is None else _fingerprint(net)  # only trained weights know a tokenizer
        self.schedule = warmup_steps, decay_share, final_lr_share
        self.score = Score()
        self.losses: list[Tensor] = []  # of the micro-batches of the step under way
        self.latest: dict[str, Tensor] = {}  # the latest step's train_loss and grad_norm, on this rank's device

    def forward(self, batch: Batch) -> Tensor:
        documents = {} if batch.documents is None else {"documents": batch.documents}
        return self.net(batch.tokens, targets=batch.targets, **documents)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch if device.type == "cpu" else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self(batch)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.score.update(self(batch), (batch.targets != IGNORE).sum())

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.score.compute(), prog_bar=True)
        self.score.reset()

    def configure_optimizers(self) -> MuonAdamW:
        options: Any = self.hparams
        blocks = [module for module in self.net.modules() if isinstance(module, Block) and options.optimizer == "muon"]
        rates = options.lr, options.muon_lr, options.embedding_lr or options.lr
        groups = parameter_groups(self.net, blocks, *rates, options.weight_decay)
        return MuonAdamW(groups, options.betas, options.momentum)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        trainer = self.trainer
        step = trainer.global_step
        factor = rate_factor(step, trainer.max_steps, *self.schedule)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.latest["train_loss"] = self.losses[0] if len(self.losses) == 1 else torch.stack(self.losses).mean()
        self.losses.clear()
        if internals.is_logging_step(trainer, step + 1):
            self.log("train_loss", self.latest["train_loss"], prog_bar=True, sync_dist=True)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip as Lightning does, but keep the norm: it also shows whether every gradient is finite."""
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        norms = torch._foreach_norm([param.grad for param in params])  # get_total_norm costs a tiny model 1% more
        norm = self.latest["grad_norm"] = whole(torch.linalg.vector_norm(torch.stack(norms)))
        if gradient_clip_val and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(params, gradient_clip_val)
        elif gradient_clip_val:
            torch.nn.utils.clip_grads_with_norm_(params, gradient_clip_val, norm)

    def setup(self, stage: str) -> None:
        store = self.trainer.datamodule.store  # type: ignore[attr-defined]
        self.tokenizer, self.score.tokens_per_byte = store.tokenizer, len(store.val.tokens) / max(store.val.n_bytes, 1)
        self.net.used_vocab_size, self.net.start_token = self.tokenizer.vocab_size, first_token(self.tokenizer)
        for module in self.net.modules():
            if self.hparams["compile"] and isinstance(module, Block | Head):
                module.compile()  # in place, so the weights keep their names and the blocks share one graph

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        del saved["loops"]  # they count micro-batches, which would tie the file to one number of devices
        saved |= checkpoint.header(self.net, self.tokenizer)

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        internals.skip_to_step(self.trainer, saved["global_step"])


def _fingerprint(net: Decoder) -> str:
    return fingerprint([parameter.flatten()[:64].tolist() for parameter in net.parameters()])
