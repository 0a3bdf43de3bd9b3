"""An install works away from the checkout, and the package keeps its shape."""

import ast
import functools
import importlib.util
import inspect
import re
import shutil
import subprocess
import tomllib
import typing

import pytest

import opake_compile as oc
from helpers import ROOT, python

STEP = """
import sys, torch, opake_compile as oc, opake_compile.passes as passes
assert passes.__file__.startswith(sys.argv[1]) and oc.__file__.startswith(sys.argv[1])
optimizer = oc.compile(oc.optimizers.sgd(0.5), [p := torch.zeros(3)])
optimizer.step(grads=[torch.ones(3)])
assert not {"opake", "opacus", "transformers", "lightning", "pygraphviz"} & sys.modules.keys()
report = oc.explain(optimizer)
print(p[0].item(), report.kernels[0].language, "<svg" in report.to_html())
"""


def files_in(folder):
    """Modules, C++ headers and templates. It does not follow the link to `passes`."""
    kinds = (".py", ".hpp", ".html", ".typed")
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.suffix in kinds}


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_compiles_and_steps(kind, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("opake_compile", "passes"):
        shutil.copytree(
            ROOT / folder,
            source / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    if kind == "wheel":
        python("-m", "build", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit -m test",
        ):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, package)
    assert not (site / "passes").exists()
    assert files_in(site / "opake_compile") == files_in(ROOT / "opake_compile") | {
        f"passes/{name}" for name in files_in(ROOT / "passes")
    }
    assert python("-c", STEP, site, cwd=tmp_path, PYTHONPATH=str(site)).split() == [
        "-0.5",
        "C++",
        "True",
    ]


PACKAGE = "opake_compile"
PRIVATE_ATTRIBUTES = {"_local_tensor", "_spec", "_version", "_base", "_schema", "_is_view"}


@functools.cache
def sources():
    """The syntax tree of each module, by its path with dots."""
    folders = {PACKAGE: ROOT / PACKAGE, f"{PACKAGE}.passes": ROOT / "passes"}
    return {
        ".".join([name, *file.relative_to(folder).with_suffix("").parts]): ast.parse(
            file.read_text("utf-8")
        )
        for name, folder in folders.items()
        for file in folder.rglob("*.py")
    }


def imported(path, tree):
    """Each name that is imported anywhere in a module, and what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(origin, path.rpartition(".")[0])
            yield from ((a.asname or a.name, f"{origin}.{a.name}") for a in node.names)


def folder_of(module):
    return [*module.split("."), None][1]


def private_torch(trees):
    found = []
    for path, tree in trees.items():
        if folder_of(path) == "_torch":
            continue
        aliases = dict(pairs := list(imported(path, tree)))
        names = [name for _, name in pairs]
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(owner, name) | ast.Call(
                    ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
                ) if name.startswith("_"):
                    first, *rest = ast.unparse(owner).split(".")
                    first = "torch" if name in PRIVATE_ATTRIBUTES and first != "self" else first
                    names.append(".".join([aliases.get(first, first), *rest, name]))
        found += [(path, name) for name in names if re.match(r"torch(\..+)?\._[^_]", name)]
    return found


def test_private_parts_of_torch_are_used_in_one_folder():
    assert private_torch(sources()) == []


@pytest.mark.parametrize(
    "code",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "add = [torch._foreach_add_]",
        "import torch.distributed as dist\ndist._tensor",
        "getattr(torch.cuda, '_sleep', None)",
        "shard = param._local_tensor",
    ],
)
def test_a_planted_use_is_found(code):
    path = f"{PACKAGE}.runtime.keys"
    planted = ast.Module([*sources()[path].body, *ast.parse(code).body], [])
    assert private_torch({path: planted})


def explains_itself(export):
    """Whether it has a sentence of its own, and not one that it inherited or a dataclass made."""
    text = inspect.cleandoc(export.__doc__ or "").partition("\n\n")[0]
    return len(text.split()) >= 2 and text.endswith(".")


def test_every_export_explains_itself():
    """The reference is made from the docstrings, and test_reference.py holds it to them."""
    modules = [oc, *(getattr(oc, n) for n in oc.__all__ if inspect.ismodule(getattr(oc, n)))]
    exports = {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}
    assert [name for name, export in exports.items() if not explains_itself(export)] == []

    class Pair(typing.NamedTuple):
        first: int
        second: int

    class Error(oc.RuleError):
        pass

    assert not any(map(explains_itself, [Pair, Error, lambda: None]))


def test_make_wheels_collects_every_dependency_but_the_machines_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    plan = subprocess.run(["make", "-n", "wheels"], cwd=ROOT, check=True, capture_output=True)
    missing = {re.match(r"[\w-]+", name)[0] for name in wanted}
    assert missing - set(re.findall(r"[\w-]+", plan.stdout.decode())) <= {"torch", "numpy"}
