"""Why there is no Adamax."""

from typing import NoReturn

import opake_compile as oc


def adamax(*args: object, **kwargs: object) -> NoReturn:
    """Raise `ConfigurationError`: Adamax cannot be corrected for noise."""
    raise oc.ConfigurationError(
        "There is no adamax for DP training. It keeps the largest |g + noise| that it has seen, "
        "so the noise's size stays in its state, and nothing can be subtracted to remove it. Use "
        "adamw, or torchopt.adamax if the training is not private."
    )
