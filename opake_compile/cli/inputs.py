"""From words on the command line to a rule, its options and a model."""

from __future__ import annotations

import ast
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import opake_compile as oc
from opake_compile.cli.models import MODELS, Shapes
from opake_compile.errors import UnfitLeaf
from opake_compile.frontend.functional import Transformation
from opake_compile.tracing.tracer import trace

DTYPES = ("float32", "float64", "bfloat16", "float16")


def _is_rule(value: object) -> bool:
    return hasattr(value, "__wrapped__") and hasattr(value, "__signature__")


BUILT_IN: dict[str, Callable[..., Transformation]] = {
    name: value for name, value in vars(oc.optimizers).items() if _is_rule(value)
}


def _factory(name: str) -> Callable[..., Transformation]:
    file, colon, attribute = name.rpartition(":")
    if not colon:
        if name == "adamax":
            oc.optimizers.adamax()
        rules, where = BUILT_IN, "Built in are"
    else:
        sys.path.insert(0, str(Path(file).resolve().parent))  # as `python my_file.py` would
        try:
            rules = {k: v for k, v in runpy.run_path(file).items() if _is_rule(v)}
        except Exception as error:
            raise oc.ConfigurationError(f"{file} raised {type(error).__name__}: {error}") from None
        where = f"{file} has"
    if attribute not in rules:
        raise oc.ConfigurationError(
            f"There is no rule {attribute!r}. {where}: {', '.join(rules) or 'none'}."
        )
    return rules[attribute]


def optimizer(name: str, arguments: dict[str, object], *positional: object) -> Transformation:
    """A rule, called."""
    try:
        return _factory(name)(*positional, **arguments)
    except TypeError as error:
        raise oc.ConfigurationError(str(error)) from None


def _value(node: ast.expr) -> object:
    """A literal, a dtype, a bare word or a call of a built-in rule. Nothing is evaluated."""
    if isinstance(node, ast.Call):
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        return optimizer(ast.unparse(node.func), keywords, *map(_value, node.args))
    if isinstance(node, (ast.Name, ast.Attribute)):
        word = ast.unparse(node).removeprefix("torch.")
        if word in BUILT_IN:
            return optimizer(word, {})
        known = {"true": True, "false": False} | {
            name: getattr(torch, name) for name in (*DTYPES, "int8")
        }
        return known.get(word, word)
    if isinstance(node, ast.Constant) and node.value in (*DTYPES, "int8"):
        return getattr(torch, str(node.value))
    if isinstance(node, ast.Dict) and all(node.keys):
        return dict(zip(map(_value, node.keys), map(_value, node.values), strict=True))  # type: ignore[arg-type]
    return ast.literal_eval(node)


def options(words: Sequence[str]) -> dict[str, object]:
    """The arguments of a rule."""
    result = {}
    for word in words:
        name, _, text = word.partition("=")
        try:
            result[name.replace("-", "_")] = _value(ast.parse(text, mode="eval").body)
        except oc.ConfigurationError:
            raise
        except (SyntaxError, ValueError):
            raise oc.ConfigurationError(
                f"Cannot read {word!r}. Write NAME=VALUE, as in lr=0.1."
            ) from None
    return result


def fitting(opt: Transformation, shapes: Shapes) -> Shapes:
    """The shapes that a rule does not refuse with `oc.require`. It is an error if there is none."""
    config, refusals = opt.config, {}
    hypers, target = config.resolve(config.defaults, 0), config.target()
    for shape in dict.fromkeys(shapes.values()):
        try:
            trace(config, hypers, shape, target)
        except UnfitLeaf as error:
            refusals[shape] = error
    if result := {name: shape for name, shape in shapes.items() if shape not in refusals}:
        return result
    raise next(iter(refusals.values()))


def model(name: str, dtype: str) -> torch.nn.Module | list[tuple[str, torch.Tensor]]:
    """A model on the `meta` device. Of a Hugging Face model, only the config is read."""
    if name in MODELS:
        shapes = MODELS[name]().items()
        return [(k, torch.empty(s, dtype=getattr(torch, dtype), device="meta")) for k, s in shapes]
    try:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            built: torch.nn.Module = (
                kind(config) if kind else transformers.AutoModel.from_config(config)
            )
    except (ImportError, OSError, ValueError) as error:
        raise oc.ConfigurationError(
            f"The model {name!r} is none of {', '.join(MODELS)}, and transformers cannot build "
            f"it: {str(error).splitlines()[0]}"
        ) from None
    return built.to(getattr(torch, dtype))
