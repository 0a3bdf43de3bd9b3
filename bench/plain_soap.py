"""SOAP as a plain loop, after the algorithm in arXiv:2409.11321: an oracle and a yardstick."""

import torch


def _along(axis, matrix, x):
    """`matrix` times each of the vectors that lie along an axis of `x`."""
    return torch.tensordot(matrix, x, ([1], [axis])).movedim(0, axis)


class PlainSoap(torch.optim.Optimizer):
    def __init__(self, params, lr=3e-3, betas=(0.95, 0.95), weight_decay=0.01, every=10, most=1e4):
        super().__init__(params, {})
        self.lr, self.betas, self.weight_decay = lr, betas, weight_decay
        self.every, self.most = every, most

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                self._step(param, param.grad, self.state[param])

    def _step(self, param, grad, own):
        beta1, beta2 = self.betas
        if not own:
            own.update(t=0, m=torch.zeros_like(grad), v=torch.zeros_like(grad), grams={}, bases={})
        else:
            own["t"] += 1
            own["m"].lerp_(grad, 1 - beta1)
            turned, momentum = grad, own["m"]
            for axis, basis in own["bases"].items():
                turned, momentum = (_along(axis, basis.T, x) for x in (turned, momentum))
            own["v"].mul_(beta2).addcmul_(turned, turned, value=1 - beta2)
            step = momentum / own["v"].sqrt().add_(1e-8)
            for axis, basis in own["bases"].items():
                step = _along(axis, basis, step)
            hats = (1 - beta2 ** own["t"]) ** 0.5 / (1 - beta1 ** own["t"])
            param.sub_(step, alpha=self.lr * hats).mul_(1 - self.lr * self.weight_decay)
        for axis in range(grad.ndim * (grad.ndim > 1)):
            if grad.shape[axis] > self.most:
                continue
            others = [at for at in range(grad.ndim) if at != axis]
            outer = torch.tensordot(grad, grad, (others, others))
            if not own["t"]:
                own["grams"][axis] = (1 - beta2) * outer
                own["bases"][axis] = torch.linalg.eigh(outer).eigenvectors.fliplr()
                continue
            gram = own["grams"][axis].lerp_(outer, 1 - beta2)
            if own["t"] % self.every == 0:
                powered = gram @ own["bases"][axis]
                values = torch.linalg.vecdot(own["bases"][axis], powered, dim=0)
                order = values.argsort(descending=True)
                own["v"] = own["v"].index_select(axis, order)
                own["bases"][axis] = torch.linalg.qr(powered[:, order]).Q
