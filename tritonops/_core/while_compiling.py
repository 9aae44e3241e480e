"""Questions that Dynamo would answer by itself, wrongly. Import this only under it, since marking them loads Dynamo."""

from collections.abc import Callable

import torch

from tritonops._core import torch_private


@torch.compiler.assume_constant_result
def exports_to_onnx() -> bool:
    """The exporter's second attempt goes through Dynamo, which would say no."""
    return torch.onnx.is_in_onnx_export()


@torch.compiler.assume_constant_result
def exports_or_transforms() -> bool:
    """With torch 2.11, Dynamo would say that `torch.compile` exports too."""
    return torch.compiler.is_exporting() or bool(torch_private.in_torch_func())


@torch.compiler.assume_constant_result
def once(action: Callable[[], None]) -> bool:
    """Does it while tracing, and leaves it out of the graph."""
    action()
    return True
