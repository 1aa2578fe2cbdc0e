"""One optimizer that applies Muon to the group named "muon" and AdamW to the others."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from zoo.hardware import native_bf16
from zoo.optim.owners import over_replicas, over_shards
from zoo.optim.shards import is_sharded, local_tensor
from zoo.optim.state import key_state_by_name


class MuonAdamW(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) takes a matrix, (out, in), or each of a stack of them, (N, out, in).

    `torch.optim.Muon` is not used because it iterates in bf16 even where that is emulated, one matrix at a time.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], momentum: float) -> None:
        super().__init__(groups, {"betas": betas, "momentum": momentum, "fused": True})
        self.replicas: Any = None  # the process group of ranks with the same weights, which can share the work
        self.orthogonalise: Callable[[Tensor, torch.dtype], Tensor] = orthogonalise  # or its compiled form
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

        # Nesterov's momentum. `_foreach_lerp` cannot take sharded tensors in torch 2.11.
        directions = [grad.lerp(mean, group["momentum"]) for grad, mean in zip(grads, means, strict=True)]
        for param, update in zip(params, self._updates(directions), strict=True):
            rate = group["lr"] * max(1, param.size(-2) / param.size(-1)) ** 0.5
            local_tensor(param).sub_(update, alpha=rate)

    def _updates(self, directions: list[Tensor]) -> list[Tensor]:
        """This rank's part of each orthogonalised direction. Each matrix is the work of one rank."""
        dtype = torch.bfloat16 if native_bf16(directions[0].device) else torch.float32
        transform = partial(self._in_batches, dtype=dtype)
        if self.replicas is not None and not is_sharded(directions[0]):
            return over_replicas(transform, directions, dtype, self.replicas)
        if not is_sharded(directions[0]):
            return transform(directions)
        matrices = [direction for direction in directions if direction.dim() == 2]
        stacks = [local_tensor(direction) for direction in directions if direction.dim() > 2]  # of whole matrices
        of_matrices = iter(over_shards(transform, matrices, dtype) if matrices else ())
        of_stacks = iter(transform(stacks))
        return [next(of_matrices if direction.dim() == 2 else of_stacks) for direction in directions]

    def _in_batches(self, directions: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Orthogonalise equal shapes together."""
        batches, updates = defaultdict(list), list(directions)
        for index, direction in enumerate(directions):
            if direction.numel():
                batches[direction.shape].append(index)
        for batch in batches.values():
            stacked = torch.stack([directions[index] for index in batch])
            results = self.orthogonalise(stacked.flatten(0, -3), dtype).unflatten(0, stacked.shape[:-2])
            for index, result in zip(batch, results, strict=True):
                updates[index] = result
        return updates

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


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of (N, rows, columns) close to 1, by Newton-Schulz iteration.

    The coefficients are Keller Jordan's: they trade exactness for a steep rise from zero.
    """
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype)
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
