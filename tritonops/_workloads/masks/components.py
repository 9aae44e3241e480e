"""Connected components beside SciPy, with the copies that it needs from and to the device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import tritonops
from tritonops._cases.masks.inputs import logits, noise, spiral
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload

ndimage = Library("scipy.ndimage")


def _areas(masks: Tensor) -> Tensor:
    return tritonops.connected_components(masks)[1]


def _areas_in_scipy(masks: Tensor) -> Tensor:
    """Its labels are numbered otherwise."""
    areas = np.empty(masks.shape, np.int32)
    for mask, result in zip(masks.cpu().numpy(), areas, strict=True):
        labels, _ = ndimage.label(mask, np.ones((3, 3)))
        sizes = np.bincount(labels.ravel())
        sizes[0] = 0
        result[:] = sizes[labels]
    return torch.from_numpy(areas).to(masks.device)


def _workload(model: str | None, size: str, masks: Callable[[], Tensor], cpu_bound: float | None = None) -> Workload:
    def make() -> Race:
        return Race(_areas, _areas_in_scipy, (masks(),))

    return Workload("connected_components", model, size, make, peer="SciPy", cpu_bound=cpu_bound)


WORKLOADS = (
    _workload("SAM 2", "100 masks of 256 x 256", lambda: logits(100, 256, 256) > 0),
    _workload(None, "noise of 2,048 x 2,048", partial(noise, 1, 2048, 2048)),
    _workload(
        None, "a spiral of 2,048 x 2,048", partial(spiral, 2048, 2048), cpu_bound=3
    ),  # a million runs of one pixel
)
