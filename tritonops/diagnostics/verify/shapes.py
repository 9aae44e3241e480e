"""Kernels trust their arguments, and a saved call skips the public checks. So it must fit its declared shapes."""

from typing import Any

from torch import Tensor

from tritonops._core.tensors import tensors_in
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics.calls import Call


def check_shapes(call: Call) -> None:
    """Raises `ValueError`, naming the first tensor that doesn't fit."""
    known: dict[str, Any] = {}
    operator = OPERATORS[call.name]
    names = [name for name, kind in zip(operator.parameters, operator.types, strict=True) if "Tensor" in kind]
    for name, shape in zip(names, operator.shapes.split(", "), strict=True):
        for tensor in tensors_in(call.arguments[name]):
            if not _fits(tensor, shape.split(), known):
                raise ValueError(f"{name} has shape {list(tensor.shape)}, which doesn't fit [{shape}] here")


def _fits(tensor: Tensor, shape: list[str], known: dict[str, Any]) -> bool:
    sizes: list[Any] = list(tensor.shape)
    if shape[0] in ("*", "...") and (leading := len(sizes) - len(shape) + 1) >= 0:
        sizes[:leading] = [sizes[:leading]]
    return len(sizes) == len(shape) and all(
        symbol in ("_", "...") or size == (int(symbol) if symbol.isdigit() else known.setdefault(symbol, size))
        for symbol, size in zip(shape, sizes, strict=True)
    )
