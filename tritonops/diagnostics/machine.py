"""Which device is present, and what a result must say about it to be comparable."""

import importlib
import os
import platform
import shutil
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tritonops._core.routing import GPU_TYPES

PACKAGES = ("tritonops", "torch", "triton", "torchvision", "numpy")
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")


def best_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(accelerator.type if accelerator and accelerator.type in GPU_TYPES else "cpu")


def unusable_gpu() -> str | None:
    """Why torch can't use a GPU that this machine has, unless the user has hidden it."""
    files = [*Path("/dev").glob("nvidia[0-9]*"), *(Path("/dev").glob("kfd") if torch.version.hip else ())]
    if not files or best_device().type != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        return str(error).splitlines()[0]
    return "it finds no device"


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "hip": torch.version.hip}
    versions["driver"] = _NVIDIA_DRIVER.read_text().strip() if _NVIDIA_DRIVER.exists() else None
    return {
        "device": {"type": device.type, "name": device_name(device)},
        "host": {"cpu": _cpu_name(), "system": platform.system(), "torch_threads": torch.get_num_threads()},
        "versions": versions | {package: _version(package) for package in PACKAGES},
        "tuning": os.environ.get("TRITONOPS_TUNING") or None,
    }


def summary(described: Mapping[str, Any]) -> str:
    """One line of what `describe` returned."""
    versions = ", ".join(f"{name} {version}" for name, version in described["versions"].items() if version)
    tuning = f"; TRITONOPS_TUNING={described['tuning']}" if described.get("tuning") else ""
    return f"{described['device']['name']}, {described['host']['system']}: {versions}{tuning}"


def device_name(device: torch.device) -> str:
    return _cpu_name() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _version(package: str) -> str | None:
    # Not from package metadata: tritonops may run uninstalled, and Triton ships under several names.
    try:
        return str(importlib.import_module(package).__version__)
    except ImportError:
        return None
    except Exception as error:  # such as a torchvision that was built for another torch
        return f"(fails to import: {type(error).__name__})"


def missing_build_tools() -> str:
    """Sentences that say what Triton lacks to build its launcher, which it does at its first launch on a GPU."""
    advice = ""
    if platform.system() == "Windows":  # triton-windows brings a compiler, and Python there has its headers
        return advice
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        advice += " Triton needs a C compiler, and finds none: install gcc (`apt install gcc`), or point CC at one."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        advice += f" Triton needs Python's headers, and Python.h is missing: install them (`apt install {package}`)."
    return advice
