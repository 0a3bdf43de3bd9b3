"""One row for each optimizer that Opake has too."""

import itertools
from typing import NamedTuple

from helpers import CORRECTED


class Row(NamedTuple):
    """`numbers` are other than the defaults. Each of `switches` changes the graph."""

    name: str
    numbers: dict
    switches: list
    takes_pair: bool = False


CLIP, L2 = {"update_rms_clip": 0.02}, {"decoupled_weight_decay": False}
ADAM = {"betas": (0.8, 0.95), "eps": 1e-6}
TABLE = [
    Row("sgd", {"momentum": 0.8}, [{"maximize": True}, {"dampening": 0.3}]),
    Row("adam", ADAM, [CORRECTED, CLIP], True),
    Row("adamw", ADAM, [CORRECTED, CLIP, L2], True),
    Row("radam", ADAM, [CORRECTED, CLIP, {"decoupled_weight_decay": True}], True),
    Row("adadelta", {"rho": 0.8, "eps": 1e-3}, [CORRECTED, CLIP, L2], True),
    Row(
        "ademamix",
        {"betas": (0.8, 0.95, 0.99), "alpha": 3.0, "eps": 1e-6},
        [CORRECTED, CLIP, L2],
        True,
    ),
    Row("rmsprop", {"alpha": 0.9, "eps": 1e-6}, [CORRECTED, CLIP, L2], True),
    Row("adagrad", {"eps": 1e-6, "initial_accumulator_value": 0.2}, [CORRECTED, L2]),
    Row("lion", {"betas": (0.8, 0.95)}, [L2]),
    Row(
        "adafactor",
        {"decay_rate": -0.6, "eps_grad": 1e-4, "eps_root": 0.7, "update_rms_clip": 0.5},
        [CORRECTED, {"beta1": 0.7}, L2],
    ),
]


class Case(NamedTuple):
    name: str
    options: dict
    pair: bool = False
    wrapper: dict | None = None

    def make(self, library, **more):
        opt = getattr(library, self.name)(**self.options, **more)
        return opt if self.wrapper is None else library.schedule_free(opt, **self.wrapper)

    def __str__(self):
        plain = {"lr", "weight_decay"}.union(*(r.numbers for r in TABLE if r.name == self.name))
        words = [self.name, *(key for key in self.options if key not in plain)]
        words += ["defaults"] * (len(self.options) == 1) + ["pair"] * self.pair
        return "-".join(words + ["schedule_free"] * (self.wrapper is not None))


def decaying(step):
    return 0.02 / (1 + 0.1 * step)


def case(row, switches, **more):
    options = {"lr": decaying, "weight_decay": 0.1} | row.numbers
    return Case(
        row.name, options | {k: v for switch in switches for k, v in switch.items()}, **more
    )


WRAPPED = {"beta": 0.7, "warmup_steps": 4}
EVERYTHING_ON = [case(row, row.switches) for row in TABLE]
EVERYTHING_ON.append(case(TABLE[2], [CORRECTED, CLIP], wrapper=WRAPPED))

# Each option is on in one of these and off in another. Compiling every product would take an hour.
COMPILED = [
    *(Case(row.name, {"lr": 0.01}) for row in TABLE),
    *EVERYTHING_ON,
    *(case(row, [CORRECTED], pair=True) for row in TABLE if row.takes_pair),
    Case("sgd", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "moment_requires_grad": True}),
    Case("adamw", {"lr": 0.01}, wrapper={}),
]
EVERY_PRODUCT = [
    case(row, switches, pair=pair)
    for row in TABLE
    for count in range(len(row.switches) + 1)
    for switches in itertools.combinations(row.switches, count)
    for pair in {False, row.takes_pair}
]
EVERY_PRODUCT += [case(row, row.switches, pair=row.takes_pair, wrapper=WRAPPED) for row in TABLE]
EVERY_PRODUCT += [known for known in COMPILED if known not in EVERY_PRODUCT]
