"""Builds the scheduler and the instruction handlers with g++, and caches them on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-O2", "-ftree-vectorize", "-march=native", "-std=c++17", "-shared", "-fPIC", "-w", "-fwrapv"]
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
_handlers: dict[str, int] = {}


@functools.cache
def scheduler() -> ctypes.CDLL:
    path = _cache() / "scheduler.so"
    if not path.exists():
        _compile((HERE / "machine.cpp").read_text(), path)
    return ctypes.PyDLL(str(path))  # keeps the GIL: the scheduler's state is global


def library(name: str, flags: Sequence[str], version: str) -> ctypes.CDLL:
    """One of this folder's sources, built against that `version` of what its `flags` link to."""
    source = (HERE / name).read_text()
    path = _cache() / f"{_digest(''.join([source, *flags, version]))}.so"
    if not path.exists():
        _compile(source, path, flags)
    return ctypes.CDLL(str(path))


def handlers(bodies: set[str]) -> dict[str, int]:
    """Gives the address of a compiled handler for each body."""
    names = {body: "h" + _digest(body) for body in bodies if body not in _handlers}
    missing = {body: name for body, name in names.items() if not (_cache() / name).exists()}
    if missing:
        source = "\n".join(['#include "machine.h"', *(_function(*item) for item in missing.items())])
        library = _cache() / f"{_digest(source)}.so"
        _compile(source, library)
        for name in missing.values():
            with contextlib.suppress(FileExistsError):  # another process built the same handler
                (_cache() / name).symlink_to(library)
    for body, name in names.items():
        function = ctypes.CDLL(str((_cache() / name).resolve()))[name]
        _handlers[body] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return _handlers


def _function(body: str, name: str) -> str:
    operands = sorted(set(re.findall(r"\br(\d+)\b", body)))
    head = "".join(f"u64* r{i} = w[in.slot[{i}]]; " for i in operands)
    return f'extern "C" void {name}(Warp& w, const Instr& in, u32 m) {{ {head}\n{body} }}'


def _compile(source: str, target: Path, flags: Sequence[str] = ()) -> None:
    partial = target.with_suffix(f".{os.getpid()}")
    command = ["g++", *FLAGS, f"-I{HERE}", "-xc++", "-", *flags, "-o", str(partial)]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
    partial.rename(target)


@functools.cache
def _cache() -> Path:
    cpu = re.findall(r"flags.*", Path("/proc/cpuinfo").read_text())[:1] or [platform.machine()]
    sources = [(HERE / name).read_text() for name in ("machine.h", "machine.cpp")]
    path = Path(tempfile.gettempdir()) / f"ptxsim-{_digest(''.join(cpu + sources + FLAGS))}"
    path.mkdir(exist_ok=True)
    return path


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
