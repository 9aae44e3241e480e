"""The types of the case table's rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import tritonops
from tritonops import compat
from tritonops._core.dtypes import FLOATS
from tritonops._core.tensors import map_tensors


@dataclass(frozen=True)
class Sample:
    """One call. `make` gives fresh keyword arguments, with float32 tensors on the CPU."""

    name: str
    make: Callable[[], dict[str, Any]]
    peer_agrees: bool = True  # False where the contract differs from the peer on purpose
    launches: bool = True  # False where there is nothing to compute
    own_kernels: bool = False  # True if it reaches a kernel that the first sample doesn't
    large: bool = False  # True if only compiled kernels can run it in reasonable time


@dataclass(frozen=True)
class BadCall:
    """The first sample with `argument` replaced by `value` must raise `error`, naming the argument."""

    argument: str
    value: Any
    error: type[Exception] = ValueError


@dataclass(frozen=True)
class Entry:
    """A public function. Its first sample is small and ordinary: the costly generic tests use that one."""

    function: Callable[..., Any]
    samples: tuple[Sample, ...]
    bad_calls: tuple[BadCall, ...]
    peer: str | None = None  # dotted name of a function with the same signature
    differentiable: tuple[str, ...] = ()  # the arguments that get a gradient
    dtypes: tuple[torch.dtype, ...] = FLOATS
    stays_float32: tuple[str, ...] = ()  # arguments that keep their type when the others go below float32
    has_kernel: bool = True
    compiles: bool = True  # under torch.compile(fullgraph=True)
    gradcheck: Mapping[str, Any] | None = field(default_factory=dict)  # options; None if the gradient isn't the slope
    syncs: int = 0
    float_atomics: bool = False  # True if atomics order its sums, so that it repeats only in torch's deterministic mode

    @property
    def deterministic_modes(self) -> tuple[bool, ...]:
        """The settings of `torch.use_deterministic_algorithms` that between them reach all of its kernels."""
        return (False, True) if self.float_atomics else (False,)

    @functools.cached_property
    def name(self) -> str:
        """The function's shortest name within the package, such as `nms` or `compat.mmcv.nms`."""
        name = self.function.__name__
        homes = {"": tritonops, "compat.mmcv.": compat.mmcv, "compat.ultralytics.": compat.ultralytics}
        return next(prefix for prefix, home in homes.items() if getattr(home, name, None) is self.function) + name

    def cast(self, arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """`arguments` with its floating-point tensors in `dtype`."""
        spared = () if dtype == torch.float64 else self.stays_float32
        return {
            name: value if name in spared else map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)
            for name, value in arguments.items()
        }
