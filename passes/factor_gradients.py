"""Keep each gradient of one record as the factors that it is the product of.

Unlike the passes over a rule, this one works on the graph of a loss and its backward pass.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

aten = torch.ops.aten
_SAME_ELEMENTS = {
    aten.detach.default,
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.reshape.default,
    aten.expand.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.sum.dim_IntList,
}
_SWAPS = {aten.t.default, aten.transpose.int, aten.permute.default}
_ZEROS = {aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default}


class TermKind(enum.StrEnum):
    """What a term's operands are."""

    PRODUCT = "product"  # the two matrices of a matmul
    CONVOLUTION = "convolution"  # the output's gradient and the input, whose windows are the rows
    LOOKUP = "lookup"  # indices, and for each a row that is added at that index
    DENSE = "dense"  # the gradient itself


class Term(NamedTuple):
    """A summand of a gradient.

    Attributes:
        matrix: The shape in which it gives the gradient's elements, after any transposing.
        options: A convolution's window, stride, padding and dilation, or a lookup's padding index.
    """

    kind: TermKind
    operands: tuple[Any, ...]
    matrix: tuple[int, ...] = ()
    transposed: bool = False
    options: tuple[Any, ...] = ()


def factor_gradient(gradient: Node) -> list[Term]:
    """A gradient as terms that share one matrix shape, or as one dense term.

    Before:  dW = t(mm(xᵀ, dy)) + embedding_dense_backward(de, ids)
    After:   dW = product(xᵀ, dy)ᵀ + lookup(ids, de)
    """
    terms = _terms(gradient)
    if terms and len({term.matrix for term in terms}) == 1:
        return terms
    return [Term(TermKind.DENSE, (gradient,))]


def _arguments(node: Node) -> list[Any]:
    """Their types follow from the operation's schema, which the caller knows."""
    return list(node.args)


def _shape(node: Node) -> tuple[Any, ...]:
    return tuple(int(n) if is_concrete_int(n) else n for n in node.meta["val"].shape)


def has_the_elements_of(source: object, node: Node) -> bool:
    """Whether the source of a node is of floats, and has as many as the node."""
    if not isinstance(source, Node) or not isinstance(value := source.meta["val"], torch.Tensor):
        return False
    return value.is_floating_point() and statically_known_true(
        value.numel() == node.meta["val"].numel()
    )


def _terms(node: Node) -> list[Term]:
    """None at all if some part has no factors, since then the others would save nothing."""
    if node.op != "call_function" or not all(type(size) is int for size in _shape(node)):
        return []
    op, args = node.target, _arguments(node)
    if op in _SAME_ELEMENTS:
        return _terms(args[0]) if has_the_elements_of(args[0], node) else []
    if op in _SWAPS:
        return _swapped(node, _terms(args[0]))
    if op is not aten.add.Tensor:
        return _ending_in(node)
    terms: list[Term] = []
    while node.target is aten.add.Tensor:  # a loop, since a recurrent layer's sum is long
        first, second = _arguments(node)
        is_plain = has_the_elements_of(first, node) and has_the_elements_of(second, node)
        if node.kwargs or not is_plain or not (last := _terms(second)):
            return []
        terms, node = last + terms, first
    return (rest := _terms(node)) and rest + terms


def _swapped(node: Node, terms: list[Term]) -> list[Term]:
    source, *axes = _arguments(node)
    shape = _shape(source)
    order = list(range(len(shape)))
    if node.target is aten.permute.default:
        order = [order[axis] for axis in axes[0]]
    elif len(order) > 1:
        a, b = axes or (0, 1)
        order[a], order[b] = order[b], order[a]
    order = [axis for axis in order if shape[axis] != 1]
    if order == sorted(order):
        return terms
    matrix = tuple(size for size in shape if size != 1)
    if any(term.kind != TermKind.PRODUCT or term.matrix != matrix for term in terms):
        return []
    return [t._replace(matrix=matrix[::-1], transposed=not t.transposed) for t in terms]


def _ending_in(node: Node) -> list[Term]:
    """The term of an operation that ends a weight's backward pass."""
    op, args, shape = node.target, _arguments(node), _shape(node)
    by_rows = (*shape[:1], math.prod(shape[1:]))
    if op is aten.mm.default or (op is aten.bmm.default and shape[0] == 1):
        return [Term(TermKind.PRODUCT, tuple(args), shape[-2:])]
    if op is aten.embedding_dense_backward.default:
        rows, indices, _, padding, by_frequency = args
        if by_frequency:
            return []
        return [Term(TermKind.LOOKUP, (indices, rows), by_rows, False, (padding,))]
    if op is operator.getitem and args[0].target is aten.convolution_backward.default:
        grad, image, _, _, stride, padding, dilation, transposed, _, groups, _ = args[0].args
        window = shape[2:], stride, padding, dilation
        if args[1] == 1 and groups == 1 and not transposed and _is_constant(window):
            return [Term(TermKind.CONVOLUTION, (grad, image), by_rows, False, window)]
    if op is aten.index_put.default and args[0].target in _ZEROS and args[3:] == [True]:
        indices, rows = args[1][0], args[2]
        if len(args[1]) == 1 and indices.meta["val"].dtype in (torch.int32, torch.int64):
            if statically_known_true(_count(rows) == _count(indices) * by_rows[1]):
                return [Term(TermKind.LOOKUP, (indices, rows), by_rows, False, (-1,))]
    return []


def _count(node: Node) -> Any:
    return node.meta["val"].numel()


def _is_constant(window: Sequence[Sequence[object]]) -> bool:
    return all(type(number) is int for numbers in window for number in numbers)
