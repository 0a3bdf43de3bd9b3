"""The stand-in for tensors and numbers that rules and passes compute with."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

import torch
from torch.fx import Node
from torch.fx.node import Target as FxTarget
from torch.fx.node import map_aggregate

from opake_compile.graph import host, marks
from opake_compile.graph.source import rule_error
from opake_compile.graph.sources import Source
from opake_compile.graph.spec import INTEGER, Shape, ShapeUse, Spec, Target, spec_of

Nest = TypeVar("Nest")


class Recorder(Protocol):
    """What values need of the graph that they are added to. `RuleGraph` documents each."""

    shape: Shape
    target: Target
    leaf_spec: Spec
    grad: Value
    param: Value
    constants: list[torch.Tensor]
    guards: dict[Node, float]
    baked: bool

    def add(
        self,
        target: FxTarget,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        kind: Spec,
        **meta: object,
    ) -> Value: ...
    def record(self, target: FxTarget, *args: object, **kwargs: object) -> Any: ...
    def input(self, source: Source, kind: Spec, label: str) -> Value: ...
    def size(self, axis: int) -> Value: ...
    def use_shape(self, use: ShapeUse) -> None: ...
    def decide(self, test: Node) -> bool | None: ...


def map_nest(nest: Nest, function: Callable[[object], object]) -> Nest:
    """Map the leaves of a nest of arguments. FX's own types leave no room for a `Value`."""
    return map_aggregate(nest, function)  # type: ignore[type-var, arg-type]


def unwrap(args: object) -> Any:
    """Replace each `Value` in a nest of arguments with its node."""
    return map_nest(args, lambda arg: arg.node if isinstance(arg, Value) else arg)


def values_in(args: object) -> list[Value]:
    """The `Value`s in a nest of arguments."""
    found: list[object] = []
    map_nest(args, found.append)
    return [arg for arg in found if isinstance(arg, Value)]


class Sizes(tuple["Value", ...]):
    """What `.shape` gives in a rule."""

    def numel(self) -> Value | int:
        return math.prod(self)


class Value:
    """A tensor or a number in a rule. Whatever is done to it is added to its graph."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to our operators
    device = torch.device("cpu")  # tensors that a rule makes are moved to the leaf when it runs

    def __init__(self, graph: Recorder, node: Node, size_of: tuple[Value, int] | None = None):
        self.graph = graph
        self.node = node
        self.size_of = size_of

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_method = getattr(torch.Tensor, func.__name__, None) is func
        graph = values_in((tuple(args), kwargs))[0].graph
        return graph.record(func.__name__ if is_method else func, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(torch.Tensor, name, None)):
            raise AttributeError(f"A value in a rule has no attribute {name!r}")
        return functools.partial(self.graph.record, name, self)

    @property
    def spec(self) -> Spec:
        return spec_of(self.node)

    @property
    def operand(self) -> Value:
        """The value that this mark or operation is applied to."""
        return Value(self.graph, self.node.all_input_nodes[0])

    def detail(self, name: str) -> Any:
        """A keyword argument of this mark."""
        arg = self.node.kwargs[name]
        return Value(self.graph, arg) if isinstance(arg, Node) else arg

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> Sizes:
        self.graph.use_shape(ShapeUse.RANK)
        axes = self.spec.axes or (None,) * len(self.spec.shape)
        sizes = [
            self.graph.add(operator.add, (size, 0), {}, INTEGER, number=size)
            if axis is None
            else self.graph.size(axis)
            for axis, size in zip(axes, self.spec.shape, strict=True)
        ]
        return Sizes(Value(self.graph, size.node, (self, dim)) for dim, size in enumerate(sizes))

    @property
    def T(self) -> Value:
        return self.mT if self.ndim == 2 else self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Value:
        return self.transpose(-2, -1)

    def dim(self) -> int:
        return self.ndim

    @overload
    def size(self, dim: None = None) -> Sizes: ...
    @overload
    def size(self, dim: int) -> Value: ...
    def size(self, dim: int | None = None) -> Sizes | Value:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Value | int:
        return self.shape.numel()

    def zeros_like(self) -> Value:
        zeros: Value = self.graph.record(torch.zeros_like, self)
        return zeros

    def ones_like(self) -> Value:
        ones: Value = self.graph.record(torch.ones_like, self)
        return ones

    def as_extent(self) -> Value:
        """This size, as an argument that the kernel takes from the tensor it belongs to."""
        assert self.size_of is not None
        return self.graph.add(marks.extent, self.size_of, {}, Spec(dtype=torch.int64))

    def _guard(self) -> float:
        """The number itself. The rule is traced again when it changes."""
        number: float | None = self.node.meta.get("number")
        if number is None:
            what = "state, on a number that is on a device or, outside an `if`, on the step"
            raise rule_error(
                f"A rule cannot branch on, or make a Python number of, "
                f"{'what depends on ' + what if self.spec.host else 'the value of a tensor'}. "
                "Use torch.where(condition, a, b), torch.maximum or another torch function."
            )
        self.graph.guards[self.node] = number
        return number

    def item(self) -> Any:
        """Leave the graph with this number's present value."""
        number = self._guard()
        self.graph.baked = True
        return {torch.bool: bool, torch.int64: int}.get(self.dtype, float)(number)

    def __bool__(self) -> bool:
        test: Value = self if self.dtype == torch.bool else self != 0
        answer = self.graph.decide(test.node) if test.node.meta.get("number") is None else None
        return bool(test._guard()) if answer is None else answer

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __hash__(self) -> int:
        if self.spec.host and self.node.meta.get("number") is None:
            raise rule_error(
                "A rule cannot look up the step or state in a set or a dict. Test the step against "
                "a tuple, as in `if state.step in (1, 3)`, or use torch.where."
            )
        return hash(self.item()) if self.spec.host else id(self)

    def __round__(self, digits: int | None = None) -> float:
        number: float = self.item()
        return round(number, digits)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        if not self.spec.shape:
            raise TypeError("a single number was given where several are needed")
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: object, value: object) -> None:
        raise rule_error("A rule cannot assign into a tensor. Use torch.where.")

    def __pos__(self) -> Value:
        return self

    def __format__(self, spec: str) -> str:
        number = self.node.meta.get("number")
        if number is None:
            return f"<{self.node.meta.get('label', 'value')}>"
        return format(int(number) if self.dtype == torch.int64 else float(number), spec)

    def __repr__(self) -> str:
        return format(self)

    if TYPE_CHECKING:  # the operators are filled in below, and `__getattr__` gives the methods

        def _operator(self, other: object = None) -> Value: ...
        def _equality(self, other: object) -> Any: ...
        def _tensor_method(self, *args: object, **kwargs: object) -> Value: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _operator
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __getitem__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __or__ = _operator
        __eq__ = __ne__ = _equality
        to = sqrt = sum = mean = where = clamp_min = clamp_max = _tensor_method
        permute = transpose = _tensor_method


def _method(target: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    def method(self: Value, *other: object) -> object:
        if target in (operator.eq, operator.ne) and isinstance(other[0], (str, type(None))):
            return NotImplemented
        return self.graph.record(target, *((*other, self) if reflected else (self, *other)))

    return method


def _augmented(target: Callable[..., object]) -> Callable[..., object]:
    """`x *= y` only rebinds `x`. For `g` and `p`, the tracer checks that the result is used."""

    def method(self: Value, other: object) -> object:
        result = self.graph.record(target, self, other)
        if isinstance(result, Value) and self.node in (self.graph.grad.node, self.graph.param.node):
            result.node.meta["rebinds"] = True
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Value, f"__i{_name}__", _augmented(getattr(operator, _name)))
for _name in (*host.OPERATORS, *host.LOGIC, "matmul", "getitem"):
    setattr(Value, f"__{_name.rstrip('_')}__", _method(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and_", "or_"):
    setattr(Value, f"__r{_name.rstrip('_')}__", _method(getattr(operator, _name), reflected=True))
for _name in ("abs", "floor", "ceil"):
    setattr(Value, f"__{_name}__", _method(getattr(torch, _name)))
