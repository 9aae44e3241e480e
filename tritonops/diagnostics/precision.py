"""Runs a kernel that is to be judged, whatever precision the program has chosen for torch's matrix products."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from tritonops._core.wrapper import Operator

_switching = threading.RLock()  # the setting is the whole process's


def on_kernel_at_full_precision(operator: Operator[..., Any], args: Sequence[Any]) -> Any:
    """With TF32 allowed, the products in `deform_conv2d` would miss float32's tolerance on a healthy device."""
    backends: Any = torch.backends
    libraries = [backends.cuda.matmul, backends.mkldnn.matmul]
    with _switching:
        chosen = [library.fp32_precision for library in libraries]
        try:
            for library in libraries:
                library.fp32_precision = "ieee"
            return operator.on_kernel(args)
        finally:
            for library, precision in zip(libraries, chosen, strict=True):
                # An inherited value reads like the library's own. Written back, it would outlast the global one.
                library.fp32_precision = "none"
                if library.fp32_precision != precision:
                    library.fp32_precision = precision
