"""Cases for turned filters."""

import math
from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv


def filters(shape: tuple[int, ...], rotations: int) -> dict[str, Any]:
    order = torch.rand(math.prod(shape[2:]), rotations, generator=generator()).argsort(0)
    return {"input": feature_map(*shape), "indices": (order + 1).int().view(*shape[2:], rotations)}


def _no_permutation() -> dict[str, Any]:
    indices = torch.tensor([[2, 0], [2, 5], [-(2**31), 4], [1, 2**31 - 1]], dtype=torch.int32)
    return {"input": feature_map(2, 2, 1, 2, 2), "indices": indices.view(1, 2, 2, 2)}


ENTRIES = (
    Entry(
        mmcv.active_rotated_filter,
        (
            Sample("ordinary", partial(filters, (2, 3, 1, 2, 2), 2)),
            Sample("several blocks", partial(filters, (2, 70, 2, 3, 3), 2)),
            Sample("no permutation", _no_permutation),
            Sample("no filters", partial(filters, (2, 0, 1, 3, 3), 8), launches=False),
        ),
        (
            BadCall("input", torch.ones(2, 3, 2, 2)),
            BadCall("indices", torch.ones(1, 2, 2, 2), TypeError),
            BadCall("indices", torch.ones(1, 3, 3, 2, dtype=torch.int32)),
            BadCall("indices", torch.ones(1, 2, 2, 0, dtype=torch.int32)),
        ),
        differentiable=("input",),
    ),
)
