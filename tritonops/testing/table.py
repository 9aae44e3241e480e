"""The types of the case table's rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tritonops._dtypes import FLOATS

ALIGNMENT = 16  # Triton compiles anew for a pointer that isn't a multiple of this; more of an offset doesn't matter


@dataclass(frozen=True)
class Sample:
    """One call. `make` gives fresh keyword arguments, with float32 tensors on the CPU."""

    name: str
    make: Callable[[], dict[str, Any]]
    peer_agrees: bool = True  # False where the contract differs from the peer on purpose
    launches: bool = True  # False where there is nothing to compute
    own_kernels: bool = False  # True if it reaches a kernel that the first sample doesn't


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
    float_atomics: bool = False  # True if it repeats only in torch's deterministic mode, which selects other kernels

    @property
    def deterministic_modes(self) -> tuple[bool, ...]:
        """The settings of `torch.use_deterministic_algorithms` that between them reach all of its kernels."""
        return (False, True) if self.float_atomics else (False,)

    @property
    def name(self) -> str:
        """The function's name within the package, such as `nms` or `compat.mmcv.nms`."""
        module = self.function.__module__.removeprefix("tritonops.").partition("._")[0]
        return self.function.__name__ if module.startswith("ops.") else f"{module}.{self.function.__name__}"

    def cast(self, arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """`arguments` with its floating-point tensors in `dtype`."""
        spared = () if dtype == torch.float64 else self.stays_float32
        return {
            name: value if name in spared else map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)
            for name, value in arguments.items()
        }


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to every tensor inside nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def moved(value: Any, device: torch.device | str, copy: bool = False) -> Any:
    """`value` with its tensors on `device`. Unlike `.to`, this keeps gaps, zero strides and misalignment."""
    target = torch.device(device)

    def move(tensor: Tensor) -> Tensor:
        if not copy and tensor.device.type == target.type and target.index in (None, tensor.device.index):
            return tensor
        offset = tensor.storage_offset() % ALIGNMENT if tensor.numel() else 0
        length = offset + span(tensor.shape, tensor.stride())
        flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        flat.set_(tensor.untyped_storage(), tensor.storage_offset() - offset if length else 0, (length,), (1,))
        result = flat.to(target, copy=True).as_strided(tensor.shape, tensor.stride(), offset)
        return result.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(move, value)
