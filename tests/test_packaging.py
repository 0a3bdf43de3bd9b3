"""An install works away from the checkout, and the package keeps its shape."""

import ast
import shutil
import subprocess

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
    assert python("-c", STEP, site, cwd=tmp_path, PYTHONPATH=str(site)).split() == [
        "-0.5",
        "C++",
        "True",
    ]


def imports(folder):
    nodes = [
        node
        for file in folder.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
    ]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return modules + [
        f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names
    ]


def test_imports_run_one_way():
    layers = ["graph", "passes", "tracing", "compiler", "runtime", "fronts", "report", "cli"]
    for at, layer in enumerate(layers):
        later = tuple(f"opake_compile.{name}." for name in layers[at + 1 :])
        modules = imports(ROOT / "opake_compile" / layer)
        assert modules and not [module for module in modules if module.startswith(later)]


def test_private_torch_stays_in_one_file():
    files = [*(ROOT / "opake_compile").rglob("*.py"), *(ROOT / "passes").glob("*.py")]
    users = {
        file.name
        for file in files
        if any(
            word in file.read_text("utf-8") for word in (" torch._", "(torch._", "torch.utils._")
        )
    }
    assert users == {"_torch.py"}


def test_every_export_is_documented():
    manual = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    for module in (oc, oc.optimizers, oc.serialization):
        for name in module.__all__:
            assert getattr(module, name).__doc__ and name in manual, name
