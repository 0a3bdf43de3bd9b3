"""The built-in optimizers. Each is a rule, written with nothing that a user lacks."""

from opake_compile.optimizers._adadelta import adadelta
from opake_compile.optimizers._adafactor import adafactor
from opake_compile.optimizers._adagrad import adagrad
from opake_compile.optimizers._adam import adam
from opake_compile.optimizers._adamax import adamax
from opake_compile.optimizers._adamw import adamw
from opake_compile.optimizers._ademamix import ademamix
from opake_compile.optimizers._clip21_budget import clip21_epsilon, clip21_noise_stddev
from opake_compile.optimizers._clip21_sgd2m import clip21_sgd2m
from opake_compile.optimizers._lion import lion
from opake_compile.optimizers._muon import muon
from opake_compile.optimizers._prodigy import prodigy
from opake_compile.optimizers._radam import radam
from opake_compile.optimizers._rmsprop import rmsprop
from opake_compile.optimizers._schedule_free import schedule_free
from opake_compile.optimizers._sgd import sgd
from opake_compile.optimizers._soap import soap
from opake_compile.optimizers._weight_ema import weight_ema

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "clip21_epsilon",
    "clip21_noise_stddev",
    "clip21_sgd2m",
    "lion",
    "muon",
    "prodigy",
    "radam",
    "rmsprop",
    "schedule_free",
    "sgd",
    "soap",
    "weight_ema",
]
