"""Builds many of Inductor's C++ kernels as one library, and finds each again on the disk.

Most of g++'s time on a kernel goes to the header that all kernels share. A library is what Inductor
would have written for each kernel, with its binding, one after the other. Inductor builds it, with
its flags and its precompiled header, in its cache folder.

A note for each kernel names its library, so a kernel is found whatever it was built with. Notes are
written once the library has loaded, and no two builds share a file name: what a killed build leaves
is never read. A lock only keeps ranks from doing the same work.
"""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from refold import _core
from refold._torch import private

Entry = Callable[..., None]

_ONE_FUNCTION = re.compile(
    r'(\s*#include <torch/csrc/inductor/cpp_prefix\.h>\s*extern "C"\s+void\s+)kernel(?=\()'
)
_REACHES_OTHERS = re.compile(r'#(?!pragma (omp|GCC ivdep|GCC unroll|unroll)\b)|extern "C"')
_HEADER_LINE = re.compile(r"^#(?:include <.*>|define PY_SSIZE_T_CLEAN)\n", re.MULTILINE)
# Less source than this builds in about the time that another g++ takes to read the header.
_CHARACTERS_WORTH_A_CORE = 30_000


@dataclass(frozen=True)
class Kernel:
    argument_types: tuple[str, ...]
    source: str

    def can_share_a_library(self) -> bool:
        """Not with headers, macros or helpers of its own, as a template for a product has."""
        head = _ONE_FUNCTION.match(self.source)
        return head is not None and not _REACHES_OTHERS.search(self.source, head.end())

    def note(self, command: str) -> Path:
        key = private.code_hash(f"{self.argument_types}{self.source}", command)
        return Path(private.cache_path(key, "refold_kernel")[2])


def build_command() -> str:
    """Stands for the command that Inductor would build with, as its settings are now."""
    options = private.BuildOptions(
        **private.KernelCache.cpp_compile_command_flags, device_type="cpu"
    )
    line = private.Builder(name="o", sources="i", BuildOption=options).get_command_line()
    return f"{line} {_vector_instructions()} {torch.__version__} {torch.version.git_version}"


def _vector_instructions() -> object:
    """What Inductor picks them by. To pick, it runs probes, which can take seconds."""
    if not hasattr(torch.cpu, "get_capabilities"):
        picked = private.pick_vector_isa()
        return str(picked), picked.build_arch_flags()
    cpp, processor = private.inductor_config.cpp, torch.cpu.get_capabilities()
    # How many cores and how much cache a rank has makes no difference.
    features = sorted(name for name, has in processor.items() if has is True)
    limits = cpp.simdlen, cpp.vec_isa_ok, os.environ.get("ATEN_CPU_CAPABILITY")
    return features, processor.get("sve_max_length"), limits


@functools.cache
def _binder(position: int) -> Any:
    """Inductor's binding and loader, for the kernel at this position of a library."""

    class Binder(private.KernelCache):
        entry_function = f"kernel_{position}" if position else "kernel"
        call_entry_function = private.KernelCache.call_entry_function.replace(
            "kernel", entry_function
        )

    return Binder


def _bound_source(kernel: Kernel, position: int) -> str:
    binder, sources = _binder(position), []

    class Reader(binder):  # type: ignore[valid-type,misc]
        @classmethod
        def load_async(cls, source: str, *_: Any, **__: Any) -> None:
            sources.append(source)

    renamed = _ONE_FUNCTION.sub(rf"\1{binder.entry_function}", kernel.source, count=1)
    Reader.load_pybinding_async(kernel.argument_types, renamed)
    return f"namespace part_{position} {{\n{sources[0]}\n}}\n"


def _entry(library: Path, position: int) -> Entry:
    binder = _binder(position)
    module = private.load_library(binder, str(library), library.name.partition(".")[0])
    return getattr(module, binder.entry_function)


def find(kernel: Kernel, command: str) -> Entry | None:
    """The kernel, if any process has built it with this command."""
    if private.inductor_config.force_disable_caches:
        return None
    note = kernel.note(command)
    try:
        position, library = note.read_text().split(" ", 1)
        return _entry(Path(os.path.normpath(note.parent / library)), int(position))
    except (OSError, ImportError, ValueError):
        return None


def _shares(kernels: list[Kernel]) -> list[list[Kernel]]:
    """One for each g++, of about equal length."""
    worth = sum(len(kernel.source) for kernel in kernels) // _CHARACTERS_WORTH_A_CORE
    count = min(max(worth, 1), private.compile_threads(), len(kernels))
    shares: list[list[Kernel]] = [[] for _ in range(count)]
    for kernel in sorted(kernels, key=lambda it: -len(it.source)):
        min(shares, key=lambda share: sum(len(it.source) for it in share)).append(kernel)
    return shares


def _start(kernels: list[Kernel], in_pool: bool) -> Callable[[], Any]:
    source = "".join(_bound_source(kernel, at) for at, kernel in enumerate(kernels))
    # Once a header is in, the same line does nothing inside a namespace.
    headers = "".join(dict.fromkeys(_HEADER_LINE.findall(source)))
    submit = private.AsyncCompile.submit if in_pool else None
    return private.KernelCache.load_async(f"{headers}{source}// {uuid.uuid4()}\n", submit_fn=submit)


def _lock(notes: Collection[Path]) -> contextlib.AbstractContextManager[Any]:
    if private.inductor_config.force_disable_caches:
        return contextlib.nullcontext()
    key = private.code_hash(" ".join(sorted(note.name for note in notes)))
    return private.FileLock(Path(private.lock_folder(), f"{key}.lock"), private.LOCK_TIMEOUT)


def build(kernels: Collection[Kernel]) -> dict[Kernel, Entry]:
    """Raises what Inductor does, if one of them does not build."""
    command = build_command()
    notes = {kernel: kernel.note(command) for kernel in kernels}
    with _lock(notes.values()):
        entries = {kernel: entry for kernel in kernels if (entry := find(kernel, command))}
        shares = _shares([kernel for kernel in kernels if kernel not in entries])
        if shares:
            _core.log(f"building {sum(map(len, shares))} kernels in {len(shares)} libraries")
        for share, wait in [(share, _start(share, len(shares) > 1)) for share in shares]:
            library = Path(wait().__file__)
            for position, kernel in enumerate(share):
                entries[kernel], note = _entry(library, position), notes[kernel]
                if not private.inductor_config.force_disable_caches:
                    text = f"{position} {os.path.relpath(library, note.parent)}"
                    private.write_atomically(str(note), text, make_dirs=True)
    return entries
