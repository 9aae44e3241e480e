"""Finds somewhere to run Triton kernels on this machine."""

import importlib.util
import os
from typing import NamedTuple

import torch


class Runner(NamedTuple):
    device: str
    description: str


def choose_runner() -> Runner | None:
    """The GPU if there is one, else Triton's interpreter; None without Triton. Call it before triton is imported."""
    if importlib.util.find_spec("triton") is None:
        return None
    if os.environ.get("TRITON_INTERPRET") != "1":
        for device, module in ("cuda", torch.cuda), ("xpu", torch.xpu):
            if module.is_available():
                return Runner(device, f"GPU, {module.get_device_name()}")
    os.environ["TRITON_INTERPRET"] = "1"
    return Runner("cpu", "Triton's interpreter on the CPU")
