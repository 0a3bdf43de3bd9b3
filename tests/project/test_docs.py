"""Every code block of the manual runs. Blocks of one page share their variables."""

import re
import runpy
import shlex

import pytest

from helpers import ROOT
from opake_compile.cli import main

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def run_python(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(script.parent)
        runpy.run_path(str(script), run_name=script.parent.name)  # Dynamo keeps modules by name


@pytest.mark.filterwarnings("error:The loss cannot be captured")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks(page, tmp_path, ranks):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    if page == "distributed.md":
        ranks(2, run_python, script)
    else:
        run_python(script)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_shell_blocks(page, tmp_path, monkeypatch):
    """Our own command runs. Of the others, which install or take minutes, the target must exist."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks(page, "sh")).splitlines():
        command, *words = shlex.split(line, comments=True)
        assert all(
            (ROOT / word.partition(":")[0]).exists()
            for word in words
            if word.startswith("examples/")
        )
        if command == "opake-compile":
            assert main(words) == 0
        elif command == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text("utf-8")):
        assert (PAGES[page].parent / target).exists(), target
