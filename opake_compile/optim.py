"""Stand-ins for the classes of `torch.optim`, with their signatures, defaults and results.

Each also takes, by keyword, the further arguments of its rule and the compiler's options.
"""

import torch

from opake_compile import optimizers
from opake_compile.inplace.classes import RuleOptimizer

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "RAdam", "RMSprop"]


class SGD(RuleOptimizer, rule=optimizers.sgd, torch_class=torch.optim.SGD):
    """`torch.optim.SGD`, compiled. It keeps `momentum_buffer`."""


class Adam(RuleOptimizer, rule=optimizers.adam, torch_class=torch.optim.Adam):
    """`torch.optim.Adam`, compiled. It keeps `exp_avg`, `exp_avg_sq` and `max_exp_avg_sq`."""


class AdamW(RuleOptimizer, rule=optimizers.adamw, torch_class=torch.optim.AdamW):
    """`torch.optim.AdamW`, compiled. It keeps `exp_avg`, `exp_avg_sq` and `max_exp_avg_sq`."""


class RAdam(RuleOptimizer, rule=optimizers.radam, torch_class=torch.optim.RAdam):
    """`torch.optim.RAdam`, compiled. It keeps `exp_avg` and `exp_avg_sq`."""


class Adadelta(RuleOptimizer, rule=optimizers.adadelta, torch_class=torch.optim.Adadelta):
    """`torch.optim.Adadelta`, compiled. It keeps `square_avg` and `acc_delta`."""


class Adagrad(RuleOptimizer, rule=optimizers.adagrad, torch_class=torch.optim.Adagrad):
    """`torch.optim.Adagrad`, compiled. It keeps `sum`."""


class RMSprop(RuleOptimizer, rule=optimizers.rmsprop, torch_class=torch.optim.RMSprop):
    """`torch.optim.RMSprop`, compiled. It keeps `square_avg`, `grad_avg` and `momentum_buffer`."""
