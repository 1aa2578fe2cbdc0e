"""Resuming from a checkpoint with changed settings: in a fork, or in a run that was given more steps."""

import inspect
import warnings
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from zoo.errors import ZooError
from zoo.io.checkpoint import Checkpoint
from zoo.models.lora import adapt_rows, adapted_tokens, is_of_adapter
from zoo.training.internals import LeanCallback

# The endings of the settings that zoo or a scheduler adds to a parameter group.
_SETTINGS = ("lr", "lr_scale", "width_scale", "decay", "momentum")


def require_forkable(model: LightningModule, changes: list[str]) -> None:
    """A fork cannot change an objective's reference model, which is copied before the checkpoint is loaded."""
    uses_reference = getattr(getattr(model, "objective", None), "uses_reference", False)
    if uses_reference and {"model.objective", "model.objective (its teacher)"} & set(changes):
        raise ZooError(
            "This objective measures against the model that its run started from, which a fork cannot change.\n"
            "To start from the checkpoint, name it with --model.pretrained in place of --ckpt_path."
        )


class ApplyChanges(LeanCallback):
    """Keeps the checkpoint's weights and optimizer state, but applies the new rates, schedulers, objective and length.

    Args:
        changes: The keys of the run's identity that differ from the checkpoint's.
    """

    def __init__(self, changes: list[str]) -> None:
        self.changes = changes
        self.saved: Checkpoint = {}
        self.settings: list[tuple[int, int, dict[str, Any]]] = []  # by optimizer and group
        self.scheduler_steps: list[int] = []

    def edit(self, saved: Checkpoint, model: LightningModule) -> None:
        """Fit a checkpoint to the model, before Lightning loads it."""
        self.saved = saved
        if adapted_tokens(model.state_dict()):
            self._extend_rows(model)
        own = model.state_dict()
        if any(key.startswith("model.objective") for key in self.changes):
            self._replace_objective(own)
        for name, stored in saved["state_dict"].items():
            if isinstance(stored, Tensor) and name in own and own[name].shape != stored.shape:
                if "model.net.context_length" not in self.changes:
                    shapes = f"{tuple(stored.shape)} there and {tuple(own[name].shape)} here"
                    raise ZooError(f"A fork keeps the weights of {saved['path']}, but {name} is {shapes}.")
                self._resize(name, own[name])

    def _extend_rows(self, model: Any) -> None:
        """LoRA keeps training the checkpoint's token rows, and adds those that new data needs."""
        stored, wanted = adapted_tokens(self.saved["state_dict"]), adapted_tokens(model.state_dict())
        is_other_data = any(key.startswith("data.") for key in self.changes)
        adapt_rows(model.net, list(dict.fromkeys(stored + wanted if is_other_data else stored)))
        for name, fresh in model.state_dict().items():
            if is_of_adapter(name) and self.saved["state_dict"].setdefault(name, fresh).shape != fresh.shape:
                self._resize(name, fresh)

    def _replace_objective(self, own: dict[str, Tensor]) -> None:
        """An objective's weight is kept if the class is the same, and so are the weight's name and shape."""
        saved, is_same_class = self.saved, "model.objective" not in self.changes
        old = {name: saved["state_dict"].pop(name) for name in list(saved["state_dict"]) if name[:10] == "objective."}
        kept = {name for name in old if is_same_class and name in own and own[name].shape == old[name].shape}
        new = {name: tensor for name, tensor in own.items() if name.startswith("objective.")}
        saved["state_dict"] |= new | {name: old[name] for name in kept}
        saved.pop("teachers", None)
        for name in old.keys() - kept:
            saved.get("training_weights", {}).pop(name, None)
            for state in self._optimizer_states(name):
                state.clear()

    def _resize(self, name: str, fresh: Tensor) -> None:
        """A table of positions or of tokens keeps the rows that both sizes have."""
        old_shape = self.saved["state_dict"][name].shape
        shared = tuple(slice(min(sizes)) for sizes in zip(old_shape, fresh.shape, strict=True))

        def resized(stored: Tensor, start: Tensor) -> Tensor:
            start[shared] = stored[shared]
            return start

        for weights in (self.saved["state_dict"], self.saved.get("training_weights", {})):
            if name in weights:
                weights[name] = resized(weights[name], fresh.to("cpu", copy=True))
        for state in self._optimizer_states(name):
            moments = {key: value for key, value in state.items() if getattr(value, "shape", None) == old_shape}
            state |= {key: resized(value, value.new_zeros(fresh.shape)) for key, value in moments.items()}

    def _optimizer_states(self, name: str) -> list[dict[str, Any]]:
        return [
            optimizer["state"][index]
            for optimizer in self.saved["optimizer_states"]
            for group in optimizer["param_groups"]
            for index, known in zip(group["params"], group.get("param_names", ()), strict=False)
            if known == name.removeprefix("net.") and index in optimizer["state"]
        ]

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        """The optimizers and schedulers are built, and have not yet loaded their state."""
        built, before = optimizers_as_built(trainer), self.saved["run"].get("optimizers")
        if before and (kinds := [one["class"] for one in before]) != [one["class"] for one in built]:
            raise ZooError(
                f"A fork keeps the state of its parent's optimizer, so it must use {' and '.join(kinds)} too."
            )
        configs = trainer.lr_scheduler_configs
        follows_length = configs and not any(config.reduce_on_plateau for config in configs)
        if not follows_length and all(key.startswith(("trainer.", "data", "seed")) for key in self.changes):
            return
        for number, optimizer in enumerate(trainer.optimizers):
            keywords = inspect.signature(type(optimizer).__init__).parameters.keys() - {"params"}
            for index, group in enumerate(optimizer.param_groups):
                settings = {key: _copied(x) for key, x in group.items() if key in keywords or key.endswith(_SETTINGS)}
                if before and not follows_length and "peak_lr" not in group and before[number]["rates"][index]:
                    reached = self.saved["optimizer_states"][number]["param_groups"][index]["lr"]
                    settings["lr"] *= reached / before[number]["rates"][index]  # keep the decay reached so far
                self.settings.append((number, index, settings))
        if follows_length:
            self.scheduler_steps = [state.get("last_epoch", 0) for state in self.saved["lr_schedulers"]]
            for new in configs[len(self.scheduler_steps) :]:
                self.scheduler_steps.append(trainer.global_step if new.interval == "step" else trainer.current_epoch)
            self.saved["lr_schedulers"] = []

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        for number, index, settings in self.settings:
            group = trainer.optimizers[number].param_groups[index]
            group.pop("scheduled_lr", None)
            group.update(settings)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # torch warns that no optimizer steps
            for config, count in zip(trainer.lr_scheduler_configs, self.scheduler_steps, strict=False):
                for _ in range(count):
                    model.lr_scheduler_step(config.scheduler, None)
        self.saved = {}


def optimizers_as_built(trainer: Trainer) -> list[dict[str, Any]]:
    """Each optimizer's class, and the rate of each of its groups."""
    return [
        {"class": type(one).__name__, "rates": [float(group.get("lr") or 0) for group in one.param_groups]}
        for one in trainer.optimizers
    ]


def _copied(setting: Any) -> Any:
    return setting.clone() if isinstance(setting, Tensor) else setting
