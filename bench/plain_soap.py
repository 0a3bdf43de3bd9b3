"""SOAP as a plain loop, after the algorithm in arXiv:2409.11321: an oracle and a yardstick."""

import torch


class PlainSoap(torch.optim.Optimizer):
    def __init__(self, params, lr=3e-3, betas=(0.95, 0.95), weight_decay=0.01, every=10, most=1e4):
        super().__init__(params, {})
        self.lr, self.betas, self.weight_decay = lr, betas, weight_decay
        self.every, self.most = every, most

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                grad = param.grad.reshape(len(param), -1) if param.ndim > 1 else param.grad
                self._step(param, grad, self.state[param])

    def _step(self, param, grad, own):
        beta1, beta2 = self.betas
        if not own:
            own.update(t=0, m=torch.zeros_like(grad), v=torch.zeros_like(grad), grams={}, bases={})
        else:
            own["t"] += 1
            own["m"].lerp_(grad, 1 - beta1)
            turned, momentum = grad, own["m"]
            for axis, basis in own["bases"].items():
                turned, momentum = (x @ basis if axis else basis.T @ x for x in (turned, momentum))
            own["v"].mul_(beta2).addcmul_(turned, turned, value=1 - beta2)
            step = momentum / (own["v"] / (1 - beta2 ** own["t"])).sqrt_().add_(1e-8)
            for axis, basis in own["bases"].items():
                step = step @ basis.T if axis else basis @ step
            param.mul_(1 - self.lr * self.weight_decay)
            param.sub_(step.view_as(param), alpha=self.lr / (1 - beta1 ** own["t"]))
        for axis in range(2 * (grad.ndim == 2)):
            if grad.shape[axis] > self.most:
                continue
            outer = grad.T @ grad if axis else grad @ grad.T
            if not own["t"]:
                own["grams"][axis] = (1 - beta2) * outer
                own["bases"][axis] = torch.linalg.eigh(outer).eigenvectors.fliplr()
                continue
            gram = own["grams"][axis].lerp_(outer, 1 - beta2)
            if (own["t"] + 1) % self.every == 0:
                own["bases"][axis] = torch.linalg.qr(gram @ own["bases"][axis]).Q
