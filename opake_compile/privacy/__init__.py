"""Plans for private training: the noise, the sampling and the ε that they give together."""

from opake_compile.privacy.mechanisms import banded, lambda_cgd
from opake_compile.privacy.plans import Plan, plan

__all__ = ["Plan", "banded", "lambda_cgd", "plan"]
