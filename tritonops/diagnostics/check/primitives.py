"""What the kernels rely on, checked against NumPy: if these fail, the fault is the driver's, torch's or Triton's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tritonops._cases.inputs import generator
from tritonops.diagnostics.agreement import assert_same

SIZES = (1, 33, 5000, 70000)  # torch changes algorithms with the size

_TORCH: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "torch compare": (lambda x: x > 3, lambda x: x > 3),
    "torch any": (
        lambda x: torch.stack([(x > 49).any(), (x > 50).any()]),
        lambda x: np.array([(x > 49).any(), (x > 50).any()]),
    ),
    "torch sort": (
        lambda x: x.sort(descending=True, stable=True).indices,
        lambda x: np.argsort(-x, kind="stable").astype(np.int64),
    ),
    "torch cumsum": (lambda x: x.long().cumsum(0), lambda x: x.astype(np.int64).cumsum()),
    "torch matmul": (lambda x: x[:64, None] @ x[None, -64:], lambda x: np.outer(x[:64], x[-64:])),
}
PRIMITIVES = (*_TORCH, "triton launch")


def check_primitive(name: str, device: torch.device) -> None:
    """Raises if it fails."""
    on_device, in_numpy = _TORCH.get(name) or (_doubled, lambda x: 2 * x)
    for size in SIZES if name in _TORCH else SIZES[:2]:
        values = torch.randint(-50, 51, (size,), generator=generator(size)).float()  # many ties, and exact sums
        assert_same(on_device(values.to(device)), torch.from_numpy(in_numpy(values.numpy())))


def _doubled(values: torch.Tensor) -> torch.Tensor:
    from tritonops.diagnostics._probe import doubled

    return doubled(values)
