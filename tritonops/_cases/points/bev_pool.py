"""Cases for sums over a bird's-eye grid."""

from functools import partial
from typing import Any

import torch

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator


def splat(count: int, channels: int, size: tuple[int, int, int, int], beyond: int = 0) -> dict[str, Any]:
    """Points all over a grid of `size` (B, D, H, W), and up to `beyond` cells past each of its sides."""
    rng = generator()
    columns = [torch.randint(-beyond, size[axis] + beyond, (count,), generator=rng) for axis in (2, 3, 1, 0)]
    tensors = {"feats": torch.randn(count, channels, generator=rng), "coords": torch.stack(columns, 1)}
    return tensors | dict(zip("BDHW", size, strict=True))


ENTRIES = (
    Entry(
        tritonops.bev_pool,
        (
            Sample("a few", partial(splat, 9, 2, (2, 2, 3, 2))),
            Sample("crowded", partial(splat, 70, 33, (1, 1, 1, 2)), own_kernels=True),
            Sample("off the grid", partial(splat, 90, 2, (2, 2, 3, 4), 1)),
            Sample("many points", partial(splat, 30_000, 80, (2, 1, 20, 25)), large=True),
            Sample("no points", partial(splat, 0, 2, (1, 1, 2, 2)), launches=False),
            Sample("no channels", partial(splat, 4, 0, (1, 1, 2, 2)), launches=False),
            Sample("no cells", partial(splat, 4, 2, (0, 1, 2, 2), 1), launches=False),
        ),
        (
            BadCall("feats", torch.ones(9)),
            BadCall("coords", torch.ones(9, 4), TypeError),
            BadCall("coords", torch.ones(9, 3, dtype=torch.int64)),
            BadCall("D", -1),
            BadCall("H", 2**29),
            BadCall("W", 2.0, TypeError),
        ),
        differentiable=("feats",),
    ),
)
