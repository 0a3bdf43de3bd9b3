"""torch's operator database, as one-line rules.

A case is an operation with one of torch's sample inputs, in one of two forms. In the *whole* form
it takes the leaf: `g` is its first argument, and `p` any other of that shape. In the *pieces* form
the leaf holds the sample's own tensors end to end, and the rule cuts them out.
"""

import functools
import itertools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import optree
import torch

import opake_compile as oc
from opake_compile.graph.spec import ShapeUse

SMALL = [(5, 7), (6, 4)]
CHUNKED = [(5, 7), (260, 131)]
_NO_ONE_ANSWER = ("empty", "new_empty", "resize")  # they give memory that was never written


@dataclass
class Case:
    name: str
    function: Any
    arguments: Any
    whole: bool

    def __post_init__(self):
        self.flat, self.tree = optree.tree_flatten(self.arguments, is_leaf=_is_size)
        self.data = [x for x in self.flat if _is_data(x)]
        self.numbers = tuple(x for x in self.flat if type(x) is float and math.isfinite(x))
        self.length = 0 if self.whole else sum(x.numel() for x in self.data)
        self.lines_up = False

    def __call__(self, g, p, start, numbers):
        """The results, from tensors or from a rule's stand-ins."""
        flat, numbers, first = [], iter(numbers), self.data[0]
        for x in self.flat:
            if _is_data(x) and not self.whole:
                piece, start = g[start : start + x.numel()], start + x.numel()
                x = piece.clone().reshape(x.shape)
            elif _is_data(x) and x.shape == first.shape:
                x = g if x is first else p
            elif torch.is_tensor(x):
                x = x.clone()
            elif type(x) is float and math.isfinite(x):
                x = next(numbers)
            flat.append(x)
        args, kwargs = self.tree.unflatten(flat)
        results = self.function(*args, **kwargs)
        results = results if isinstance(results, (tuple, list)) else [results]
        results = [x if hasattr(x, "shape") else torch.tensor(x) for x in results[:3]]
        return [torch.view_as_real(x * 1) if x.dtype.is_complex else x for x in results]


def _is_size(x):
    return isinstance(x, torch.Size)


def _is_data(x):
    return torch.is_tensor(x) and x.dtype == torch.float32


def _leaves(cases, shapes):
    """Gradients and parameters, by name."""
    generator = torch.Generator().manual_seed(0)
    if cases[0].whole:
        grads = [torch.randn(shape, generator=generator) for shape in shapes]
    else:
        data = [x.flatten() for case in cases for x in case.data]
        grads = [torch.cat([*data, torch.ones(more)]) for more in (2, 5)]
    params = [torch.randn(g.shape, generator=generator) for g in grads]
    return [{f"w{at}": x for at, x in enumerate(part)} for part in (grads, params)]


def _results(cases, g, p, numbers):
    start, numbers, results = 0, list(numbers), {}
    for case in cases:
        own = [numbers.pop(0) for _ in case.numbers]
        for at, value in enumerate(case(g, p, start, own)):
            results[f"{case.name} {at}"] = value
        start += case.length
    return results


def _plain(cases, grads, params):
    numbers = [number for case in cases for number in case.numbers]
    with warnings.catch_warnings(action="ignore"):
        return {k: _results(cases, g.clone(), params[k].clone(), numbers) for k, g in grads.items()}


def _takes_any_leaf(case):
    """Some operations trust their other tensors to fit the first, and would corrupt memory."""
    shapes = {x.shape for x in case.flat if torch.is_tensor(x) and x.ndim}
    return shapes == {case.data[0].shape} and case.data[0].ndim == 2 and case.name[0] != "_"


def _is_usable(case):
    """Whether plain torch takes the case."""
    if not case.data or any(not x.numel() or x.layout != torch.strided for x in case.data):
        return False
    if case.length > 5000 or case.whole and not _takes_any_leaf(case):
        return False
    try:
        return all(_plain([case], *_leaves([case], SMALL)).values())
    except Exception:
        return False


@functools.cache
def database():
    """The operations that take float32, by name."""
    with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    torch.backends.__dict__["__allow_nonbracketed_mutation_flag"] = True  # the import clears it
    return {
        op.full_name: op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith(_NO_ONE_ANSWER)
    }


def cases_of(name, most):
    """Up to `most` cases of each form, which are the same in every run."""
    op, chosen = database()[name], []
    with warnings.catch_warnings(action="ignore"):
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 24))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist()
    for whole in (True, False):
        cases = (
            Case(
                f"{name} {'whole' if whole else 'pieces'} {at}",
                op.op,
                ((samples[at].input, *samples[at].args), samples[at].kwargs),
                whole,
            )
            for at in order
        )
        chosen += itertools.islice(filter(_is_usable, cases), most)
    return chosen


def check(cases, backend, shapes=SMALL):
    """Step one rule that writes each result to a state, and compare those with plain torch's.

    The floats among the arguments are hyper-parameters. Falling to another back end is an error.
    """

    @oc.rule
    def rule(g, p, state, numbers=()):
        for name, value in _results(cases, g, p, numbers).items():
            state.write(name, value)
        for case in cases:
            case.lines_up = g.graph.shape_use < ShapeUse.SHAPE
        return -g

    grads, params = _leaves(cases, shapes)
    expected = _plain(cases, grads, params)
    numbers = tuple(number for case in cases for number in case.numbers)
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "opake_compile")
        optimizer = oc.compile(rule(numbers=numbers, backend=backend), params)
        optimizer.step(grads=grads)
    wrong = []
    for leaf, results in expected.items():
        for name, theirs in results.items():
            ours = optimizer.state[params[leaf]][name]
            if not _agree(ours, theirs):
                wrong.append(f"{name} on {tuple(params[leaf].shape)}")
    assert not wrong, f"wrong numbers: {wrong}"


def _agree(ours, theirs):
    if ours.shape != theirs.shape:
        return False
    if not theirs.dtype.is_floating_point:
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    tolerance = max(1e-4, torch.finfo(theirs.dtype).eps)
    return torch.allclose(ours.double(), theirs.double(), tolerance, tolerance, equal_nan=True)


def sweep(batches, backend, shapes=SMALL):
    """The cases that matched and the faults by case. A batch that fails is halved."""
    matched, faults, batches = [], {}, [batch for batch in batches if batch]
    while batches:
        batch = batches.pop()
        try:
            check(batch, backend, shapes)
            matched += batch
        except Exception as error:
            if len(batch) > 1:
                batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            elif not isinstance(error, oc.RuleError):
                faults[batch[0].name] = f"{type(error).__name__}: {str(error)[:400]}"
    return matched, faults
