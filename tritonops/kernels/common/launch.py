"""The launch layer. Every kernel is declared with `@kernel` and started with `launch`:

    @kernel(threads=64, aligned=["maps.data"], unit=["maps.x_stride"])
    def _pool_kernel(maps, out, count, scale: tl.float64, BLOCK: tl.constexpr) -> None: ...

    _pool_kernel.launch((programs,), Maps(x, *x.stride()), out, count, scale, block)

Triton's own `kernel[grid](...)` takes longer on the host than most of our kernels take on the device. This layer keeps
the binaries, and hands each straight to its launcher, where `shortcuts` finds that this Triton allows it.

Triton would also compile anew for each pattern of ones and multiples of 16 among the integers, which in detection
change at every step, and inside tuples it can't be told not to. So we compile for stand-ins of the arguments, which
have only the properties that the kernel asks for.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tritonops.kernels.common import shortcuts
from tritonops.kernels.common.interpreter import mend_interpreter

_WRONG_TYPES = mend_interpreter() if triton.knobs.runtime.interpret else frozenset()
KERNELS: dict[str, "Kernel"] = {}


class Launch(NamedTuple):
    kernel: "Kernel"
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    threads: int


# Each is told of every launch, in any thread. The launch is made only if all return true.
observers: list[Callable[[Launch], bool]] = []
_runtime, _loading = triton.knobs.runtime, threading.Lock()
_describers: dict[int, shortcuts.Describer] = {}  # for each device


class Kernel:
    def __init__(
        self, function: Callable[..., None], threads: int, fusion: bool, aligned: Collection[str],
        unit: Collection[str], all_registers: bool,
    ) -> None:  # fmt: skip
        self.name = f"{function.__module__}:{function.__name__}"
        self.threads, self.fusion, self.aligned, self.unit = threads, fusion, frozenset(aligned), frozenset(unit)
        self.all_registers, self.jit = all_registers, triton.jit(function)
        parameters = inspect.signature(function).parameters
        self._variables = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
        if self._variables != list(parameters)[: len(self._variables)]:
            raise TypeError(f"the constexpr parameters of {self.name} must come last")
        if unknown := {path.split(".")[0] for path in self.aligned | self.unit} - set(self._variables):
            raise TypeError(f"{self.name} has no parameters {sorted(unknown)}")
        self._variable_count = len(self._variables)
        self._interpreted = not isinstance(self.jit, triton.JITFunction)
        self._binaries: dict[tuple[Any, ...], tuple[CompiledKernel, bool]] = {}  # and whether it runs directly
        KERNELS[self.name] = self

    def launch(self, grid: tuple[int, ...], *args: Any, threads: int = 0) -> None:
        """Starts `grid` programs on the current device and stream. `threads` overrides the declaration's."""
        threads = threads or self.threads
        if observers and not all([observe(Launch(self, grid, args, threads)) for observe in observers]):  # noqa: C419
            return
        if self._interpreted:
            self._interpret(grid, args)
            return
        active, count = driver.active, self._variable_count
        device = active.get_current_device()
        describe = _describers.get(device) or _describers.setdefault(device, shortcuts.describer())
        key = (device, threads, describe(args[:count]), args[count:])
        binary, direct = self._binaries.get(key) or self._binaries.setdefault(key, self._loaded(args, threads))
        x, y, z = (grid + (1, 1))[:3]
        if direct:
            # Profilers add to a chain of hooks, or put a function in its place.
            before, after = _runtime.launch_enter_hook, _runtime.launch_exit_hook
            if not (getattr(before, "calls", before) or getattr(after, "calls", after)):
                stream = active.get_current_stream(device)
                binary.run(x, y, z, stream, binary.function, binary.packed_metadata, None, None, None, *args)
                return
        binary[x, y, z](*args)

    def _interpret(self, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        if wrong := _WRONG_TYPES.intersection(tensor.dtype for tensor in _tensors_in(args)):
            raise RuntimeError(
                f"the interpreter of Triton {triton.__version__} gives wrong results for {min(wrong, key=str)}. "
                "Use another type, a GPU, or tritonops.backend('reference')"
            )
        self.jit[grid](*args)

    def _loaded(self, args: tuple[Any, ...], threads: int) -> tuple[CompiledKernel, bool]:
        with _loading:  # Triton shows a binary to other threads before it is loaded
            binary = self.compile(self.stand_ins(args), threads)
            _ = binary[1, 1, 1]  # this loads it
            return binary, shortcuts.runs_directly(binary, args)

    def compile(self, stand_ins: tuple[Any, ...], threads: int) -> CompiledKernel:
        """The binary for the current device, from Triton's own caches if it is there."""
        target = driver.active.get_current_target()
        warps = max(threads // target.warp_size, 1)
        options = {"maxnreg": min(2**16 // threads, 255)} if self.all_registers and target.backend == "cuda" else {}
        try:
            return self.jit.warmup(*stand_ins, grid=(1,), num_warps=warps, enable_fp_fusion=self.fusion, **options)
        except RuntimeError as error:  # for a GPU that it has dropped, Triton says only "PassManager::run failed"
            raise RuntimeError(
                f"Triton {triton.__version__} can't compile {self.name} for {target.arch}: {error}. If it doesn't "
                "support this GPU, install a torch whose Triton does, or set TRITONOPS_BACKEND=reference"
            ) from error

    def stand_ins(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Arguments that lead to the same binary are equal here."""
        variables = []
        for name, value in zip(self._variables, args, strict=False):
            # AMD can't select between pointers of two reaches, so the tensors of one argument all get the longest.
            far = any(tensor.untyped_storage().nbytes() >= 2**31 for tensor in _tensors_in(value))
            variables.append(self._stand_in(value, name, isinstance(value, Tensor), False, far))
        return (*variables, *args[len(variables) :])

    def _stand_in(self, value: Any, path: str, aligned: bool, unit: bool, far: bool) -> Any:
        aligned, unit = aligned or path in self.aligned, unit or path in self.unit
        if isinstance(value, Tensor):
            return Pointer(value.dtype, aligned and value.data_ptr() % 16 == 0, far)
        if hasattr(value, "_fields"):
            fields = value._asdict().items()
            return value._make(self._stand_in(item, f"{path}.{name}", aligned, unit, far) for name, item in fields)
        if isinstance(value, tuple):
            return tuple(self._stand_in(item, path, aligned, unit, far) for item in value)
        if type(value) is int:
            width = 0 if -(2**31) <= value < 2**31 else 2**32
            return 1 if unit and value == 1 else width + (16 if aligned and value % 16 == 0 else 3)
        return 0.5 if isinstance(value, float) else value


def kernel(
    *, threads: int = 128, fusion: bool = False, aligned: Collection[str] = (), unit: Collection[str] = (),
    all_registers: bool = False,
) -> Callable[[Callable[..., None]], Kernel]:  # fmt: skip
    """Declares a kernel. A binary is specific to its constexprs, its arguments' types and `None`s, and to little else.

    A tensor that is an argument by itself, as outputs and workspaces are, is known to be aligned to 16 bytes when it
    is. Of integers, and of everything inside tuples, nothing is assumed unless it is named here. `"maps"` names all of
    an argument and `"maps.data"` a field, also in each item of a plain tuple.

    Args:
        threads: Of one program. A warp has 32 or 64 of them, depending on the GPU.
        fusion: Lets the compiler fuse products and sums. That changes results in the last bit, so never for decisions.
        aligned: Gets a binary of its own when it is a multiple of 16, as an integer or an address.
        unit: Gets a binary of its own when it is 1. There it is a constant, which has no `.to`.
        all_registers: Stops NVIDIA's assembler from spilling registers in order to fit more programs on a processor.
    """
    return functools.partial(
        Kernel, threads=threads, fusion=fusion, aligned=aligned, unit=unit, all_registers=all_registers
    )


def launch_path() -> str | None:
    """How binaries have been launched so far, profilers aside: "direct" if all took both shortcuts, else "public"."""
    direct = [direct for kernel in KERNELS.values() for _, direct in kernel._binaries.values()]
    if not direct:
        return None
    return "direct" if all(direct) and shortcuts.described_in_python not in _describers.values() else "public"


@dataclasses.dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor in order to compile."""

    dtype: torch.dtype
    aligned: bool
    far: bool  # its storage has 2 GiB or more

    def data_ptr(self) -> int:
        return 16 if self.aligned else 1

    def ptr_range(self) -> int:
        return 2**32 if self.far else 16


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
