"""The API reference and the troubleshooting page say what the source says."""

import ast
import functools
import importlib.util
import re
import runpy

import pytest

from helpers import ROOT

MODULES = ["", ".optim", ".optimizers", ".serialization"]
MODULES += [".privacy"] * (importlib.util.find_spec("opake_compile.privacy") is not None)


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert page("api.md") == made, "Run python docs/make_api.py"


@pytest.mark.parametrize("module", MODULES)
def test_every_export_is_in_the_reference(module):
    headings = re.findall(r"(?m)^#+ `(.*)`$", page("api.md"))
    exports = importlib.import_module(f"opake_compile{module}").__all__
    assert exports and not {f"oc{module}.{name}" for name in exports} - set(headings)


@functools.cache
def messages():
    """Each string of the source that is no docstring, with … for what is filled in."""
    found = []
    for file in [*(ROOT / "opake_compile").rglob("*.py"), *(ROOT / "passes").glob("*.py")]:
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in set(nodes) - docstrings:
            if isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
                found.append("".join(parts))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.append(node.value)
    return "\n".join(found)


def test_each_message_on_the_troubleshooting_page_is_in_the_source():
    cells = re.findall(r"(?m)^\| (?!Message )(.*?) \|", page("troubleshooting.md"))
    assert cells and all(cell[0] == cell[-1] == "`" for cell in cells)
    assert [cell for cell in cells if cell[1:-1] not in messages()] == []
