"""Building C++ into a library, and loading it."""

from __future__ import annotations

import ctypes
import hashlib
import shlex
import subprocess
import tempfile
from pathlib import Path

from opake_compile.backends import cache

PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n"


def load(source: str, flags: str = "") -> ctypes.CDLL:
    """The library of a source, which is built unless the cache has it whole."""
    path, _ = cache.fetch(source + flags, ".so", lambda: _build(source, flags))
    return ctypes.CDLL(str(path))


def _run(command: str) -> None:
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise RuntimeError(f"the C++ compiler failed: {(errors or [done.stderr])[0]}")


def _precompiled_header() -> Path:
    """Torch's headers take most of the time of a build, so they are read once."""
    from opake_compile._torch.toolchain import build_command

    name = hashlib.sha256(build_command(Path("prefix.h"), header=True).encode()).hexdigest()
    header = cache.folder() / f"{name[:40]}.h"
    if not header.exists():
        with tempfile.TemporaryDirectory(dir=header.parent) as folder:
            draft = Path(folder, header.name)
            draft.write_text(PREFIX)
            _run(build_command(draft, header=True))
            for file in sorted(Path(folder).iterdir(), reverse=True):  # the header comes last
                file.replace(header.with_name(file.name))
    return header


def _build(source: str, flags: str) -> bytes:
    from opake_compile._torch.toolchain import build_command

    with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:
        file, header = Path(folder, "stage.cpp"), _precompiled_header()
        file.write_text(source, "utf-8")
        try:
            _run(build_command(file, precompiled=header) + flags)
        except RuntimeError:  # the header may be damaged, or from another compiler
            _run(build_command(file) + flags)
            header.unlink(missing_ok=True)
        return file.with_suffix(".so").read_bytes()
