"""Capturing a loss with `torch.compile`, and using its guards without ever running its graph."""

from __future__ import annotations

import inspect
import itertools
import logging
import traceback
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import config
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.fx import GraphModule

from opake_compile.errors import NotCaptured

CompiledLoss = TypeVar("CompiledLoss")

MOST_TRACES = 48
_LOGGING = ("debug", "info", "warning", "warning_once", "warning_advice", "info_once")
_numbers = itertools.count()


class _Entered(Exception):
    """Leaves the compiled frame where its graph would start, before any of its side effects."""


class _NotCompiling(Exception):
    pass


@torch.compiler.allow_in_graph
def _result(value: Tensor) -> Tensor:
    """Marks the loss among a graph's outputs, which also hold whatever the loss stores."""
    return value.clone()


def _own_frame(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Dynamo keeps its cache by code object, and the sizes that it saw change by name."""

    def frame(model: object, record: object) -> object:
        if not torch.compiler.is_compiling():
            raise _NotCompiling
        return _result(loss(model, record))

    code = frame.__code__.replace(co_name=f"loss_{next(_numbers)}")
    return types.FunctionType(code, frame.__globals__, closure=frame.__closure__)


class Capture(Generic[CompiledLoss]):
    """The programs of one loss, each under the guards that Dynamo made for it.

    Attributes:
        written: The Python objects that any captured version of the loss assigns to.
    """

    def __init__(self, loss: Callable[..., Tensor], lower: Callable[..., CompiledLoss]) -> None:
        self._lower = lower
        self.written: list[object] = []
        self._compiled = torch.compile(_own_frame(loss), backend=self._backend, fullgraph=True)
        quiet = {getattr(logging.Logger, name, print) for name in _LOGGING} - {print}
        settings = {
            "allow_rnn": True,
            "allow_unspec_int_on_nn_module": True,  # such as a step count that the loss reads
            "suppress_errors": False,
            "skip_nnmodule_hook_guards": False,
            "recompile_limit": MOST_TRACES,
            "trace_autograd_ops": True,
            "ignore_logging_functions": quiet | {warnings.warn},
            "ignore_logger_methods": quiet,
        }
        if hasattr(config, "ignore_logging_functions"):
            del settings["ignore_logger_methods"]
        self._settings = {k: v for k, v in settings.items() if hasattr(config, k)}
        self._has_compiled = False

    def enter(self, model: object, record: object) -> tuple[CompiledLoss, Sequence[object]]:
        """The program whose guards pass, which is made now if none does, and its live inputs."""
        try:
            return self._enter(model, record)
        except NotCaptured as failure:
            if not (self._has_compiled and failure.lasts) or "specialize_float" in self._settings:
                raise
        # Dynamo leaves a float open once it has changed, and not every operation takes that.
        self._settings["specialize_float"] = True
        return self._enter(model, record)

    def _enter(self, model: object, record: object) -> tuple[CompiledLoss, Sequence[object]]:
        undo = config._make_closure_patcher(**self._settings)()  # `patch` is five times slower
        try:
            self._compiled(model, record)
        except _Entered as entered:
            return entered.args[0], entered.args[1]
        except _NotCompiling:
            pass
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise NotCaptured(
                f"it took {MOST_TRACES} traces, each for other sizes or Python values"
            ) from None
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, NotCaptured):
                raise cause from None
            stack = getattr(error, "real_stack", None) or []
            raise NotCaptured.of(cause, "".join(traceback.format_list(stack))) from error
        finally:
            undo()
        raise NotCaptured("torch.compile is turned off", lasts=False)

    def _backend(self, module: GraphModule, inputs: Sequence[object]) -> Callable[..., NoReturn]:
        self.written += _assigned_to()
        (result,) = module.graph.find_nodes(op="call_function", target=_result)
        outputs = module.graph.output_node()
        outputs.args = ((result,),)
        _replace_calls(module)
        program = self._lower(module, inputs)
        self._has_compiled = True

        def leave(*live: object) -> NoReturn:
            raise _Entered(program, live)

        return leave


def let_vary(tensor: Tensor, axes: Sequence[int]) -> None:
    """Have a trace leave these sizes open from the start, unless the loss fixes them."""
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)


def _assigned_to() -> list[object]:
    effects = InstructionTranslator.current_tx().output.side_effects
    found = ((item, effects.id_to_variable.get(id(item))) for item in effects.keepalive)
    return [
        item
        for item, variable in found
        if variable is not None
        and not isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew))
        and effects.is_modified(variable)
    ]


def _replace_calls(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                # Outside AOTAutograd, its second forward pass would draw other dropout masks.
                if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    node.target, node.kwargs = _call, {}
                elif node.target in (F.embedding, F.embedding_bag):
                    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
                    node.args, node.kwargs = (), bound.arguments | {"sparse": False}
            part.recompile()


def _call(function: Callable[..., object], *args: object) -> object:
    return function(*args)
