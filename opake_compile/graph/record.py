"""Adding a torch call to a graph, and working out the spec of its result."""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.node import Target as FxTarget

from opake_compile.graph import host, marks, ops
from opake_compile.graph.source import rule_error
from opake_compile.graph.sources import Constant
from opake_compile.graph.spec import ShapeUse, Spec
from opake_compile.graph.spellings import SPELLINGS
from opake_compile.graph.value import Nest, Recorder, Value, map_nest, values_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_KEEPS_INTEGERS = {"add", "sub", "mul", "floordiv", "mod", "neg", "abs", "clamp_min", "clamp_max"}
_KEEPS_INTEGERS |= {"where"}
_ARGUMENTS: tuple[type, ...] = (Value, int, float, complex, str, range, type(None), type(...))
_ARGUMENTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)
_ABOUT_DTYPES = {"is_floating_point", "is_complex", "result_type", "element_size", "type"}


def as_operand(graph: Recorder, arg: object) -> object:
    """Make an input of a tensor that the rule made or closed over, and a float of NumPy's."""
    if isinstance(arg, torch.Tensor):
        dtype = graph.target.dtype if arg.is_floating_point() else arg.dtype
        graph.constants.append(arg)
        if arg.ndim:
            graph.use_shape(ShapeUse.SHAPE)
        kind = Spec(tuple(arg.shape), dtype, None if arg.ndim else ())
        return graph.input(Constant(len(graph.constants) - 1), kind, "constant")
    if isinstance(arg, numbers.Real) and not isinstance(arg, bool):
        return int(arg) if isinstance(arg, numbers.Integral) else float(arg)
    return arg


def record(graph: Recorder, target: FxTarget, args: Args, kwargs: Kwargs) -> object:
    """Add a call of a function, or of a method by its name."""
    name = ops.op_name(target)
    is_operator = getattr(operator, name, None) is target
    kwargs = {key: arg for key, arg in kwargs.items() if key != "out" or arg is not None}
    if "out" in kwargs or kwargs.get("inplace") or (name[-1] == "_" != name[0] and not is_operator):
        raise rule_error(
            f"A rule cannot change a tensor in place. Use {name.rstrip('_')} and keep its result; "
            "state.write stores a value for the next step."
        )
    args = tuple(map_nest(args, lambda arg: as_operand(graph, arg)))
    kwargs = {k: map_nest(v, lambda arg: as_operand(graph, arg)) for k, v in kwargs.items()}
    kwargs.pop("device", None)
    map_nest((args, kwargs), lambda arg: _refuse_objects(name, arg))
    if name.startswith("as_strided"):
        raise rule_error(
            f"A rule cannot call {name}: the compiler chooses where its values lie in memory. "
            "Use reshape, unfold or slices."
        )
    if _writes_an_argument(name, args, kwargs):
        raise rule_error(
            f"A rule cannot change a tensor in place, as {name} does to running statistics or "
            "under max_norm. Write out its formula; state.write stores a value for the next step."
        )

    if name in ("max", "min") and len(args) == 2 and _is_operand(args[1]):
        name += "imum"
    if name in SPELLINGS and not is_operator:
        return SPELLINGS[name](*args, **kwargs)
    if target == "where":
        target, args = torch.where, (args[1], args[0], *args[2:])
    if target == "view" and not any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values())):
        # A graph has no contiguous() or clone(), so the memory may not allow a view.
        target, args, kwargs = "reshape", (*args, *kwargs.values()), {}
    if name == "to":
        dtypes = [a.dtype if isinstance(a, Value) else a for a in (*args[1:], *kwargs.values())]
        dtype = next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
        if dtype == args[0].dtype and not args[0].spec.host:
            return args[0]
        args, kwargs = (args[0], dtype), {}
    if target is operator.mul and _is_zero_times_absent_param(graph, args):
        return 0.0

    operands = values_in((args, kwargs))
    if all(value.spec.host for value in operands):
        if name in host.OPS and not kwargs:
            return _record_on_host(graph, target, args)
        if not ops.is_elementwise(name) and not isinstance(target, str):
            args, kwargs = _pinned((args, kwargs))  # a factory, such as torch.eye(rows)
            return target(*args, **kwargs)
    return _record_on_tensors(graph, target, args, kwargs)


def _refuse_objects(name: str, arg: object) -> None:
    if not isinstance(arg, _ARGUMENTS):
        raise rule_error(
            f"In a rule, {name} cannot take a {type(arg).__name__}. Give it tensors, numbers, "
            "strings and dtypes, or lists of those."
        )


def _writes_an_argument(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call mutates, although neither its name nor `out=` says so."""
    if "batch_norm" in name or "instance_norm" in name:
        return len(values_in((args, kwargs))) > 1
    return name.startswith("embedding") and kwargs.get("max_norm") is not None


def _is_operand(arg: object) -> bool:
    """Whether the second argument of `max` is something to compare with, and not a dimension."""
    return isinstance(arg, Value) and (arg.dtype != torch.int64 or not arg.spec.host)


def _is_zero_times_absent_param(graph: Recorder, args: Args) -> bool:
    """With no weight decay, `update` has to work without `params=`."""
    if graph.target.has_params:
        return False
    others = [a for a in args if not (isinstance(a, Value) and a.node is graph.param.node)]
    if len(others) != 1:
        return False
    known = not isinstance(others[0], Value) or others[0].node.meta.get("number") is not None
    return known and bool(others[0] == 0)


def _pinned(args: Nest) -> Nest:
    return map_nest(args, lambda a: a.item() if isinstance(a, Value) and a.spec.host else a)


def _record_on_host(graph: Recorder, target: FxTarget, args: Args) -> Value:
    name = ops.op_name(target)
    known = [arg.node.meta.get("number") if isinstance(arg, Value) else arg for arg in args]
    terms = args[1:] if name == "where" else args
    whole = all(a.dtype == torch.int64 if isinstance(a, Value) else type(a) is int for a in terms)
    if name in host.COMPARISONS or name in host.LOGIC:
        dtype = torch.bool
    elif name in ("floor", "ceil") or (whole and name in _KEEPS_INTEGERS):
        dtype = torch.int64
    else:
        dtype = torch.float64
    number = None if None in known else float(host.apply(name, known))
    return graph.add(target, args, {}, Spec(dtype=dtype, host=True), number=number)


def _example(graph: Recorder, arg: object) -> object:
    if not isinstance(arg, Value):
        return arg
    if arg.node.meta.get("extent") is not None:
        return arg.node.meta["extent"]
    dtype = graph.target.dtype if arg.spec.host and arg.dtype != torch.bool else arg.dtype
    return torch.empty(arg.spec.shape, dtype=dtype, device="meta")


def _run_example(graph: Recorder, target: FxTarget, args: Args, kwargs: Kwargs) -> object:
    examples, keywords = map_nest((args, kwargs), lambda arg: _example(graph, arg))
    function = getattr(torch.Tensor, target) if isinstance(target, str) else target
    if ops.is_elementwise(ops.op_name(target)):
        with contextlib.suppress(Exception):  # the full run below then says what is wrong
            return _elementwise_example(function, examples, keywords)
    return function(*examples, **keywords)


def _elementwise_example(
    function: Callable[..., torch.Tensor], examples: Args, keywords: Kwargs
) -> torch.Tensor:
    """From one element of each operand. Meta kernels are slow, and import Dynamo."""
    shapes, takes_tensors = [], ops.op_name(function) in ops.TAKE_ONLY_TENSORS

    def one_element(arg: object) -> object:
        if not isinstance(arg, torch.Tensor):
            return arg
        shapes.append(tuple(arg.shape))
        # Where torch wants a number it reads a 0-d tensor, which a kernel cannot. It refuses one
        # that requires grad, and an integer, which cannot require it, is left to the meta kernel.
        unread = not arg.ndim and not takes_tensors
        return torch.ones([1] * arg.ndim, dtype=arg.dtype, device="cpu", requires_grad=unread)

    args, kwargs = map_nest((examples, keywords), one_element)
    dtype = function(*args, **kwargs).dtype
    return torch.empty(np.broadcast_shapes(*shapes), dtype=dtype, device="meta")


def _as_size(arg: object) -> object:
    if not isinstance(arg, Value) or not arg.spec.host or arg.dtype == torch.float64:
        return arg
    if arg.size_of is None:
        return arg.item()
    extent = arg.as_extent()
    extent.node.meta["extent"] = int(arg.node.meta["number"])
    return extent


def _are_integers(name: str, operands: list[Value]) -> bool:
    """Whether a whole number has to stay one: it is cast, or meets only integers and masks."""
    dtypes = [value.dtype for value in operands if not value.spec.host]
    if not dtypes:
        return name in ops.CASTS
    return name != "truediv" and not any(dtype.is_floating_point for dtype in dtypes)


def _as_integer(graph: Recorder, arg: object) -> object:
    if isinstance(arg, Value) and arg.spec.host and arg.dtype == torch.int64:
        return graph.add(marks.integer, (arg,), {}, Spec(dtype=torch.int64))
    return arg


def _has_no_fixed_shape(name: str, args: Args, error: Exception) -> bool:
    is_mask = name == "getitem" and any(v.dtype == torch.bool for v in values_in(args[1:]))
    if is_mask or (name == "where" and len(args) == 1):
        return True
    tags = ops.tags(name)
    return isinstance(error, NotImplementedError) and (
        torch.Tag.dynamic_output_shape in tags or name.startswith(("unique", "argwhere"))
    )


def _record_on_tensors(graph: Recorder, target: FxTarget, args: Args, kwargs: Kwargs) -> object:
    name = ops.op_name(target)
    elementwise = ops.is_elementwise(name)
    if not elementwise:
        graph.use_shape(ShapeUse.RANK)
        args, kwargs = map_nest((args, kwargs), _as_size)
    elif _are_integers(name, values_in((args, kwargs))):
        args, kwargs = map_nest((args, kwargs), lambda arg: _as_integer(graph, arg))
    try:
        example = _run_example(graph, target, args, kwargs)
    except (TypeError, RuntimeError) as error:
        if _has_no_fixed_shape(name, args, error):
            raise rule_error(
                "The shape of this result depends on the values in a tensor, and a rule's shapes "
                "must not. Mask and keep the shape: torch.where(g > 0, g, 0) in place of g[g > 0]."
            ) from None
        if not any(value.spec.host for value in values_in((args, kwargs))):
            raise
        args, kwargs = _pinned((args, kwargs))  # torch wants a constant here, as in norm(p=...)
        example = _run_example(graph, target, args, kwargs)

    operands = [value.spec for value in values_in((args, kwargs))]
    varying = any(operand.varying for operand in operands)
    if isinstance(example, (tuple, list)) and all(map(torch.is_tensor, example)):
        group = graph.add(target, args, kwargs, Spec(axes=None), opaque=True)
        parts = [
            _add_opaque(graph, operator.getitem, (group, i), {}, part, varying)
            for i, part in enumerate(example)
        ]
        return type(example)(parts)
    if not isinstance(example, torch.Tensor):
        if name not in _ABOUT_DTYPES:  # such as nelement(), which holds for this shape alone
            graph.use_shape(ShapeUse.SHAPE)
        return example

    if ops.is_narrow_scaling(name, operands):  # a number widens nothing, not even a 0-d tensor
        example = example.to(next(operand.dtype for operand in operands if not operand.host))

    axes = None
    if elementwise:
        axes = ops.broadcast_axes([operand.axes for operand in operands])
    elif len(operands) == 1 and operands[0].axes is not None:
        axes = ops.result_axes(name, operands[0].axes, args, kwargs)
    if axes is None or Spec(axes=axes).shape_for(graph.shape) != example.shape:
        return _add_opaque(graph, target, args, kwargs, example, varying)
    full = axes == graph.leaf_spec.axes and (bool(axes) or any(o.full for o in operands))
    kind = Spec(tuple(example.shape), example.dtype, axes, full, varying=varying)
    return graph.add(target, args, kwargs, kind)


def _add_opaque(
    graph: Recorder,
    target: FxTarget,
    args: Args,
    kwargs: Kwargs,
    example: torch.Tensor,
    varying: bool,
) -> Value:
    """Add a call whose result is not known to line up with the leaf."""
    graph.use_shape(ShapeUse.SHAPE)
    shape = tuple(example.shape)
    full = shape == graph.shape
    axes = graph.leaf_spec.axes if full else None if shape else ()
    kind = Spec(shape, example.dtype, axes, full, varying=varying)
    return graph.add(target, args, kwargs, kind, opaque=True)
