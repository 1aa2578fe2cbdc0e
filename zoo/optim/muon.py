"""One optimizer that applies Muon to the group named "muon" and AdamW to the others."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from zoo.hardware import native_bf16
from zoo.optim.shards import full_tensor, is_sharded, shard_like
from zoo.optim.state import key_state_by_name


class MuonAdamW(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) takes a matrix, (out, in), or each of a stack of them, (N, out, in).

    `torch.optim.Muon` is not used because it iterates in bf16 even where that is emulated, one matrix at a time.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], momentum: float) -> None:
        super().__init__(groups, {"betas": betas, "momentum": momentum, "fused": True})
        key_state_by_name(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    (self._muon if group["name"] == "muon" else self._adamw)(params, group)
        return loss

    def _muon(self, params: list[Any], group: dict[str, Any]) -> None:
        grads, means = [param.grad for param in params], self._buffers(params, "momentum")
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])

        batches = defaultdict(list)  # equal shapes go together; shards go alone, so only one is ever whole
        for index, param in enumerate(params):
            batches[index if is_sharded(param) else param.shape].append(index)
        for batch in batches.values():
            ahead = [grads[index].lerp(means[index], group["momentum"]) for index in batch]  # Nesterov's momentum
            directions = torch.stack([full_tensor(direction) for direction in ahead])
            updates = orthogonalise(directions.flatten(0, -3)).unflatten(0, directions.shape[:-2])
            rate = group["lr"] * max(1, updates.size(-2) / updates.size(-1)) ** 0.5
            for index, update in zip(batch, updates, strict=True):
                params[index].sub_(shard_like(update, params[index]), alpha=rate)

    def _adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        for param in params:
            if "step" not in self.state[param]:
                self.state[param]["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        adamw(
            params,
            [param.grad for param in params],
            self._buffers(params, "exp_avg"),
            self._buffers(params, "exp_avg_sq"),
            [],
            [self.state[param]["step"] for param in params],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _buffers(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (N, rows, columns) close to 1, by Newton-Schulz iteration.

    The coefficients are Keller Jordan's: they trade exactness for a steep rise from zero.
    """
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if native_bf16(x.device) else torch.float32)
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
