"""The two private parts of Triton that make a launch quick. Each is used only after it has passed a test."""

import contextlib
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime import driver

Describer = Callable[[tuple[Any, ...]], Hashable]


def described_in_python(value: Any) -> Any:
    """All that a binary can be specific to: types, alignment, ones, wide integers, and storages of 2 GiB or more."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0, value.untyped_storage().nbytes() >= 2**31
    if type(value) is int:
        return 1 if value == 1 else (value % 16 == 0, -(2**31) <= value < 2**31)
    if isinstance(value, tuple):
        return type(value), *map(described_in_python, value)
    return type(value) if isinstance(value, float | bool) else value  # a constant is compiled in


class _Fields(NamedTuple):
    item: Any


def describer() -> Describer:
    """Makes a cache key of a launch's arguments, for the current device. Triton's own is several times quicker."""
    with contextlib.suppress(Exception):
        specialize = pkgutil.resolve_name("triton._C.libtriton:native_specialize_impl")
        backend = triton.compiler.make_backend(driver.active.get_current_target())

        def describe(args: tuple[Any, ...]) -> Hashable:
            return specialize(backend, args, False, True, True)

        floats = torch.empty(2, dtype=torch.float32, device="cpu")
        values = [None, 0.5, 1, 3, 16, 2**32 + 3, 2**32 + 16, floats, floats[1:], floats.view(torch.int32)]
        unlike = [(shaped,) for value in values for shaped in (value, (value,), _Fields((value,)))]
        if len(set(map(describe, unlike))) == len(unlike) and describe((3, 0.5)) == describe((5, 0.25)):
            return describe
    return described_in_python


class _Spy:
    """Stands for a binary in Triton's public launch, and notes what that hands to the launcher."""

    def __init__(self, binary: Any) -> None:
        self.binary, self.calls = binary, list[Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.binary, name)

    def launch_metadata(self, *_args: Any) -> None:
        """As Triton's does when there is no hook."""

    def run(self, *args: Any) -> None:
        self.calls.append(args)


def runs_directly(binary: Any, args: tuple[Any, ...]) -> bool:
    """Whether `binary[grid](*args)` comes down to the call of `binary.run` that the launch layer makes."""
    with contextlib.suppress(Exception):
        spy, grid = _Spy(binary), (0, 2, 3)  # it has no programs, in case the launch gets past the spy
        type(binary).__getitem__(spy, grid)(*args)
        (seen,), runtime = spy.calls, triton.knobs.runtime
        stream = driver.active.get_current_stream(driver.active.get_current_device())
        first = (*grid, stream, binary.function, binary.packed_metadata, None)
        rest = (runtime.launch_enter_hook, runtime.launch_exit_hook, *args)
        same_rest = all(given is expected for given, expected in zip(seen[len(first) :], rest, strict=True))
        return callable(binary.run) and seen[: len(first)] == first and same_rest
    return False
