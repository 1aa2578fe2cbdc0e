"""The two default optimizers: `adamw`, and `muon`, which uses AdamW for all but the hidden matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from zoo.hardware import native_bf16
from zoo.kernels.tracing import planned_device
from zoo.optim.shards import by_mesh, local, shard_state
from zoo.optim.whole_matrices import buckets, map_matrices
from zoo.registry import register
from zoo.torch_private import foreach

Group = dict[str, Any]


class FusedAdamW(Optimizer):
    """AdamW alone, with model.betas."""

    supplied: ClassVar[tuple[str, ...]] = ("lr", "weight_decay", "betas")

    def __init__(self, params: Any, lr: float, weight_decay: float, betas: tuple[float, float]) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "fused": True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for params in by_mesh([param for param in group["params"] if param.grad is not None]):
                    self.step_group(params, group)
        return loss

    def step_group(self, params: list[Any], group: Group) -> None:
        """Update those of a group's parameters that have gradients, and that share a device mesh."""
        for param in params:
            if "step" not in self.state[param]:
                self.state[param]["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        adamw(
            params,
            [param.grad for param in params],
            self.buffers(params, "exp_avg"),
            self.buffers(params, "exp_avg_sq"),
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

    def buffers(self, params: list[Tensor], name: str) -> list[Tensor]:
        """Each parameter's state of this name. It has the parameter's shape, and starts as zeros."""
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]


class Muon(FusedAdamW):
    """Muon (Jordan et al., 2024) on the blocks' matrices, with model.muon_lr and model.momentum; AdamW on the rest.

    A matrix in which a part declares pieces gets the update that the pieces would get as separate matrices.
    `torch.optim.Muon` is not used because it iterates in bf16 even where that is emulated, one matrix at a time.
    """

    supplied = (*FusedAdamW.supplied, "muon_lr", "momentum", "compile", "replicas")

    def __init__(
        self,
        params: Any,
        lr: float,
        weight_decay: float,
        betas: tuple[float, float],
        muon_lr: float,
        momentum: float,
        compile: bool | str = False,
        replicas: Any = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, betas)
        self.param_groups.sort(key=lambda group: group["param_kind"] != "hidden")  # the first group's rate is logged
        for group in self.param_groups:
            if group["param_kind"] == "hidden":
                by_width = group.get("muon_width_scale", 1)
                group.update(lr=muon_lr * group["lr_scale"] * by_width, momentum=momentum)
                group["weight_decay"] *= group.get("width_scale", 1) / by_width  # so lr x decay scales as AdamW's
        self.replicas = replicas
        if compile == "model":
            self.orthogonalise = torch.compile(self.orthogonalise, dynamic=False)  # type: ignore[method-assign]

    def step_group(self, params: list[Any], group: Group) -> None:
        if group.get("param_kind") != "hidden":
            return super().step_group(params, group)
        if group["weight_decay"]:
            foreach("mul_", params, 1 - group["lr"] * group["weight_decay"])
        for bucket in buckets(params):
            self._apply_updates(bucket, group)

    def _apply_updates(self, params: list[Any], group: Group) -> None:
        for param, update, rows in zip(params, self.updates(params, group), self.pieces(params, group), strict=True):
            scales = {n_rows: max(1, n_rows / param.size(-1)) ** 0.5 for n_rows in rows}
            if len(set(scales.values())) == 1:
                param.sub_(update, alpha=group["lr"] * scales[rows[0]])
            else:
                of_rows = torch.cat([torch.full((n_rows, 1), scales[n_rows], device=param.device) for n_rows in rows])
                param.sub_(update * shard_state(of_rows.expand(param.shape), param), alpha=group["lr"])

    def pieces(self, params: list[Any], group: Group) -> list[list[int]]:
        """The rows of each matrix's pieces. One that declares none is one piece."""
        declared = dict(zip(group["params"], group.get("pieces", ()), strict=False))
        return [declared.get(param) or [param.size(-2)] for param in params]

    def updates(self, params: list[Any], group: Group) -> list[Tensor]:
        """For each matrix, (out, in), or stack of them, (N, out, in): its Nesterov momentum, orthogonalised."""
        grads, means = [param.grad for param in params], self.buffers(params, "momentum")
        foreach("lerp_", means, grads, 1 - group["momentum"])
        # `_foreach_lerp` cannot take sharded tensors in torch 2.11.
        directions = [grad.lerp(mean, group["momentum"]) for grad, mean in zip(grads, means, strict=True)]
        has_bf16 = native_bf16(params[0].device) or planned_device(local(grads[0])) == "cuda"
        dtype = torch.bfloat16 if has_bf16 else torch.float32
        orthogonalise = partial(self.orthogonalise, dtype=dtype)
        return map_matrices(orthogonalise, directions, self.replicas, dtype, self.pieces(params, group))

    def orthogonalise(self, matrices: Tensor, dtype: torch.dtype) -> Tensor:
        """Bring the singular values of each of (N, rows, columns) close to 1, by Newton-Schulz iteration in `dtype`.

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


register(Muon, name="muon")
register(FusedAdamW, name="adamw")
