"""What was written and built, kept on disk so that a later process needs no Inductor.

An entry's name is a hash of all that shapes it, and a file ends with a hash of its own content. A
damaged one is thus never read, and is made again.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import hashlib
import os
import platform
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

_DIGEST = hashlib.sha256().digest_size
_PLACES = ("TORCHINDUCTOR_CACHE_DIR",)


def folder() -> Path:
    """Inside Inductor's own cache, so that what moves or clears that one does the same for ours."""
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if root is None:
        user = "unknown"
        with contextlib.suppress(KeyError, OSError):
            user = re.sub(r"[^\w.-]", "_", getpass.getuser())
        root = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return Path(root).absolute() / "opake_compile"


@functools.cache
def _release() -> str:
    """This torch, this CPU, and the files of ours that turn a stage into code."""
    package = Path(__file__).parent.parent
    files = [f for name in ("_torch", "backends") for f in sorted((package / name).glob("*.*"))]
    files += [package / "compiler/kernels.py", package / "compiler/rounding.py"]
    files += [package / "graph/marks.py", package / "graph/blocks.py"]
    cpu = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        cpu.append(next((line for line in lines if line.startswith(("flags", "Features"))), ""))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return repr((torch.__version__, torch.version.git_version, cpu, code))


def path_for(key: str, suffix: str) -> Path:
    """Where the entry for a key is."""
    settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name == "CXX" or (name.startswith("TORCHINDUCTOR_") and name not in _PLACES)
    )
    digest = hashlib.sha256(repr((_release(), settings, key)).encode()).hexdigest()
    return folder() / (digest[:40] + suffix)


def fetch(key: str, suffix: str, make: Callable[[], bytes]) -> tuple[Path, bytes]:
    """An entry's file and its content, which is made now unless it is there and whole."""
    path = path_for(key, suffix)
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[:-_DIGEST]).digest() == data[-_DIGEST:]:
            return path, data[:-_DIGEST]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError as error:
        raise OSError(
            f"the cache {path.parent} cannot be written ({error.strerror}). Point "
            "TORCHINDUCTOR_CACHE_DIR at a folder that can"
        ) from None
    with workspace as name:
        content, draft = make(), Path(name, path.name)
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
    return path, content
