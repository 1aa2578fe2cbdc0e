import torch

import zoo


@zoo.register
class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr: float, *, beta: float = 0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                momentum.lerp_(param.grad, 1 - group["beta"])
                param.data -= group["lr"] * (100 * momentum).tanh()
        return loss
