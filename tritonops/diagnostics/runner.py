"""Finds somewhere to run kernels on this machine, whatever device the tensors are on."""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch

from tritonops._core import routing, wrapper
from tritonops._core.tensors import moved
from tritonops.diagnostics import machine
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.diagnostics.precision import on_kernel_at_full_precision
from tritonops.diagnostics.worker import Worker

AGREES, DIFFERS, CANNOT_TELL = 0, 1, 2  # exit statuses
INTERPRETER = "Triton's interpreter on the CPU"
NO_TRITON = "Triton isn't installed (Linux has the package triton, Windows has triton-windows, and macOS has none)"


@dataclass(frozen=True)
class Runner:
    device: torch.device
    interprets: bool
    in_worker: bool = False

    @property
    def description(self) -> str:
        return INTERPRETER if self.interprets else f"{machine.device_name(self.device)} ({self.device})"

    def launch(self, call: Call, deterministic: bool) -> Any:
        """The kernel's answer, on the device of `call`'s tensors."""
        home = wrapper.device_of(call.args)
        if not self.in_worker:
            return moved(_launch(call.name, moved(call.args, self.device), deterministic), home)
        return moved(shared_worker().call(_launch, call.name, call.copy().args, deterministic), home)


def find_runner(device: torch.device | None = None) -> Runner | None:
    """`device` if it is a GPU, else any GPU, else Triton's interpreter. None without Triton."""
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    if triton.knobs.runtime.interpret:
        device = torch.device("cpu")
    elif device is None or device.type not in routing.GPU_TYPES:
        device = machine.best_device()
    try:
        wrapper.require_triton(device.type)
    except RuntimeError:  # this process has Triton in the wrong mode
        return Runner(torch.device("cpu"), interprets=True, in_worker=True)
    return Runner(device, triton.knobs.runtime.interpret)


@functools.cache
def shared_worker() -> Worker:
    return Worker(interprets=True)


@torch.no_grad()
def _launch(name: str, args: list[Any], deterministic: bool) -> Any:
    with deterministic_algorithms(deterministic):
        return on_kernel_at_full_precision(wrapper.OPERATORS[name], args)
