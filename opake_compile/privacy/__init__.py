"""Plans for private training: the noise, the sampling and the ε that they give together."""

from opake_compile.privacy.choices import auto, banded, blt, lambda_cgd
from opake_compile.privacy.composition import total_epsilon
from opake_compile.privacy.plans import Plan, plan

__all__ = ["Plan", "auto", "banded", "blt", "lambda_cgd", "plan", "total_epsilon"]
