"""The command with which Inductor would build C++ on this machine."""

from __future__ import annotations

from pathlib import Path

from torch._inductor import cpp_builder, cpu_vec_isa

from opake_compile._torch.session import session


def build_command(source: Path, header: bool = False, precompiled: Path | None = None) -> str:
    """A command that builds a library, or precompiles a header, beside its source."""
    with session():
        options = cpp_builder.CppTorchOptions(cpu_vec_isa.pick_vec_isa(), precompiling=header)
        if precompiled is not None:
            options.precompiled_header = str(precompiled)
        name = source.name if header else source.stem
        builder = cpp_builder.CppBuilder(name, str(source), options, str(source.parent))
        # With errno, each square root of a scalar loop has a branch and a call behind it.
        return builder.get_command_line() + " -w -fno-math-errno"
