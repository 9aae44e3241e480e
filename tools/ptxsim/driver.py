"""A Triton driver whose device is the simulator: Triton specialises and compiles as for a GPU."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from . import arguments, device
from .kernel import Kernel

SHARED_LIMITS = {80: 166912, 86: 101376, 89: 101376, 90: 232448}
_loading = threading.local()  # its `ptx` and `ttir` are those of the binary that this thread is loading


def install(arch: int = 90) -> None:
    """Sends every later Triton launch in this process to the simulator."""
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise RuntimeError("unset TRITON_INTERPRET: ptxsim runs compiled kernels")
    os.environ["DISABLE_MMA_V3"] = "1"  # wgmma is not modelled, so tl.dot uses mma.sync
    triton.knobs.runtime.kernel_load_start_hook.add(_remember_ptx)
    if byte := os.environ.get("PTXSIM_POISON"):
        device.poison(int(byte, 0))
    separate = os.environ.get("PTXSIM_DEVICE") == "1"
    triton.runtime.driver.set_active(Driver(arch, device.register() if separate else torch.device("cpu")))


def cuobjdump(*args: str, cwd: str | None = None) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, *args]
    return subprocess.run(command, cwd=cwd, check=True, text=True, capture_output=True).stdout


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.source, self.metadata = source, metadata
        self.real = arguments.RealLauncher(source, metadata) if os.environ.get("PTXSIM_LAUNCHER") == "1" else None

    def __call__(self, x: int, y: int, z: int, _stream: Any, kernel: Kernel, *rest: Any) -> None:
        given = arguments.leaves(self.source, rest[4:])
        arguments.check_specialisation(self.source, given)
        args = [(name, value) for _, name, kind, value in given if kind != "constexpr"]
        if triton.runtime.driver.active.get_active_torch_device().type == device.NAME:
            device.refuse_host_tensors(kernel.name, args)
        if self.real:
            self.real.check((x, y, z), kernel, rest, [value for _, value in args])
        kernel.launch((x, y, z), 32 * self.metadata.num_warps, args, self.metadata.shared)


class Driver:
    launcher_cls = Launcher

    def __init__(self, arch: int, torch_device: torch.device) -> None:
        self.arch, self.torch_device, self.utils = arch, torch_device, self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its compiled kernels per device

    def get_current_stream(self, _device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return self.torch_device

    def get_device_properties(self, _device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_LIMITS[self.arch], "multiprocessor_count": 132, "warpSize": 32}

    def get_benchmarker(self) -> Callable[..., Any]:
        raise RuntimeError("the simulator has no clock: use ptxsim.profile()")

    def load_binary(self, name: str, cubin: bytes, _shared: int, _device: int) -> tuple[Any, ...]:
        kernel = _load(name, cubin)
        return kernel, kernel, kernel.registers, kernel.spilled // 4, 1024

    def unload_module(self, _module: Kernel) -> None:
        pass


def _remember_ptx(_module: Any, _function: Any, _name: str, files: dict[str, str], _hash: str) -> None:
    paths = {Path(key).suffix: Path(path) for key, path in files.items()}
    _loading.ptx, _loading.ttir = paths[".ptx"].read_text(), paths[".ttir"].read_text()


def _written_barriers(ttir: str) -> set[str]:
    """The source lines of `tl.debug_barrier()`. On AMD, the compiler's own barriers order only shared memory."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ttir, re.MULTILINE))

    def line_of(place: str) -> str:
        if found := re.match(r'"([^"]+)":(\d+)', places[place]):
            return f"{found[1]}:{found[2]}"
        return line_of(re.findall(r"#loc\d*", places[place])[0])  # a call site names the callee first

    return set(map(line_of, re.findall(r"\.barrier\b.* loc\((#loc\d*)\)", ttir)))


def _load(name: str, cubin: bytes) -> Kernel:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = re.findall(r"REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage", file.name))[0]
    registers, spilled = map(int, usage)
    return Kernel(_loading.ptx, name, name, registers, spilled, _written_barriers(_loading.ttir))
