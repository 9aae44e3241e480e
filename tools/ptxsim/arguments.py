"""Checks a launch's arguments against the binary that it uses, which a cache of compiled kernels can get wrong.

With PTXSIM_LAUNCHER=1 they also pass through Triton's own CUDA launcher, into a stand-in for the driver library.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import mangle_type

from .kernel import Kernel, KernelFault, pack

STAND_IN = """
#include <string.h>
int count, sizes[4096]; unsigned long long received[4096];
int cuCtxGetCurrent(void** context) { *context = (void*)1; return 0; }
int cuPointerGetAttribute(void** out, int attribute, void* pointer) { *out = pointer; return 0; }
int cuLaunchKernelEx(void* config, void* function, void** params, void** extra) {
  for (int i = 0; i < count; i++) { received[i] = 0; memcpy(received + i, params[i], sizes[i]); }
  return 0;
}
"""
Argument = tuple[tuple[int, ...], str, str, Any]  # path, name, type, value


def leaves(source: Any, values: Sequence[Any]) -> list[Argument]:
    if len(values) != len(source.signature):
        raise KernelFault(f"{source.name}: {len(values)} arguments for {len(source.signature)} parameters")
    items = enumerate(zip(source.signature.items(), values, strict=False))
    return [leaf for place, ((name, kind), value) in items for leaf in _flatten((place,), name, kind, value)]


def _flatten(path: tuple[int, ...], name: str, kind: Any, value: Any) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for i, (inner, item) in enumerate(zip(kind, value, strict=True)):
            yield from _flatten((*path, i), f"{name}[{i}]", inner, item)
    else:
        yield path, name, kind, float(value) if kind.startswith("fp") else value


def check_specialisation(source: Any, arguments: list[Argument]) -> None:
    for path, name, kind, value in arguments:
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        if kind == "constexpr":
            compiled = getattr(source.constants.get(path, value), "value", source.constants.get(path, value))
            fits, wanted = not hasattr(value, "data_ptr") and compiled == getattr(value, "value", value), repr(compiled)
        elif kind.startswith("*"):
            fits, wanted = hasattr(value, "data_ptr") and mangle_type(value) == kind.replace("*k", "*"), kind
        else:
            fits, wanted = kind != "i32" or -(2**31) <= value < 2**31, kind
        if fits and kind != "constexpr" and "tt.divisibility" in str(source.attrs.get(path, "")):
            fits, wanted = number % 16 == 0, "a multiple of 16"
        if not fits:
            raise KernelFault(f"{source.name}: this binary was compiled for {name} as {wanted}")


class RealLauncher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.library, utils = _stand_in(), nvidia.CudaUtils()
        for name in {"launch", "build_signature_metadata"} & set(vars(utils)):  # Triton 3.6 builds one per kernel
            setattr(triton.runtime.driver.active, name, getattr(utils, name))
        self.launcher = nvidia.CudaLauncher(source, metadata)

    def check(self, grid: tuple[int, ...], kernel: Kernel, rest: Sequence[Any], values: Sequence[Any]) -> None:
        """The bytes that reach the driver must be those that the simulator gives the kernel."""
        kinds = kernel.program.params[: len(values)]
        ctypes.c_int.in_dll(self.library, "count").value = len(kinds)
        (ctypes.c_int * 4096).in_dll(self.library, "sizes")[: len(kinds)] = [int(kind[1:]) // 8 for kind in kinds]
        self.launcher(*grid, 0, 1, *rest)
        received = (ctypes.c_uint64 * 4096).in_dll(self.library, "received")
        for place, (kind, value) in enumerate(zip(kinds, values, strict=False)):
            if 0 not in grid and received[place] != int.from_bytes(pack(kind, value)[: int(kind[1:]) // 8], "little"):
                raise KernelFault(f"{kernel.name}: Triton's launcher packs parameter {place} differently")


@functools.cache
def _stand_in() -> ctypes.CDLL:
    sources = "".join(Path(nvidia.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    others = set(re.findall(r"\bcu[A-Z]\w+", sources)) - set(re.findall(r"\bcu[A-Z]\w+", STAND_IN))
    stubs = "".join(f"int {name}{version}() {{ return 0; }}\n" for name in sorted(others) for version in ("", "_v2"))
    library = Path(tempfile.mkdtemp(prefix="ptxsim-driver-")) / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", str(library)]
    subprocess.run(command, input=STAND_IN + stubs, text=True, check=True)
    library.with_suffix("").symlink_to(library)
    triton.knobs.nvidia.libcuda_path = str(library.parent)
    return ctypes.CDLL(str(library))
