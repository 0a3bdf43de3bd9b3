"""The errors that the library raises."""


class ConfigurationError(ValueError):
    """A hyper-parameter, option or input is out of range, or cannot be honoured."""


class RuleError(ValueError):
    """An update rule cannot be compiled. The message quotes the line at fault."""


class InputTypeError(TypeError):
    """A gradient or parameter is of a kind that an optimizer must not be given."""


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or does not belong to this optimizer and model."""


class UnfitLeaf(ConfigurationError):
    """An `oc.require` failed after the rule had looked at its leaf's shape."""
