"""The choice between kernel and reference."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Literal, get_args

import torch

Backend = Literal["auto", "reference", "triton"]
GPU_TYPES = ("cuda", "xpu")  # ROCm devices are of type "cuda"


def _checked(argument: str, name: str) -> str:
    if name not in get_args(Backend):
        raise ValueError(f"{argument} must be 'auto', 'reference' or 'triton', got {name!r}")
    return name


# Unlike a ContextVar, torch.compile can trace and guard on a thread-local.
class _Choice(threading.local):
    def __init__(self, name: str) -> None:
        self.name = name


choice = _Choice(_checked("TRITONOPS_BACKEND", os.environ.get("TRITONOPS_BACKEND") or "auto"))


@contextlib.contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Chooses the implementation for the calls that this thread makes inside the block.

    A backward pass takes the route of its forward pass, wherever it runs. The environment variable
    `TRITONOPS_BACKEND`, read at import, sets the choice outside any block.

    Args:
        name: `"auto"` sends GPU tensors to the kernels and all others to the reference. `"reference"` computes in
            NumPy and returns results on the inputs' device. `"triton"` never falls back: CPU tensors then need
            `TRITON_INTERPRET=1`.
    """
    previous, choice.name = choice.name, _checked("backend name", name)
    try:
        yield
    finally:
        choice.name = previous


def uses_kernel(name: str, device: torch.device) -> bool:
    return name == "triton" or (name == "auto" and device.type in GPU_TYPES)
