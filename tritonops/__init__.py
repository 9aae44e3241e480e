"""Object detection operators: a Triton kernel on GPUs, a NumPy reference elsewhere, and the same answer on both."""

from tritonops._backend import backend

__version__ = "0.1.0"

__all__ = [
    "backend",
]
