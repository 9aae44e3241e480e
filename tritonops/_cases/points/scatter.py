"""Cases for reductions over voxels."""

from functools import partial
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator
from tritonops.compat import mmcv


def scattered(count: int, channels: int, cells: tuple[int, ...], reduce_type: str) -> dict[str, Any]:
    """Distinct features, and coordinates below `cells`, of which one in twenty is negative."""
    rng = generator()
    feats = (torch.randperm(count * channels, generator=rng).view(count, channels) + 0.5) / max(count * channels, 1)
    coors = (torch.rand(count, len(cells), generator=rng) * torch.tensor(cells)).int()
    coors[torch.rand(coors.shape, generator=rng) < 0.05] = -1
    return {"feats": 4 * feats - 2, "coors": coors, "reduce_type": reduce_type}


def _odd(reduce_type: str) -> dict[str, Any]:
    choices = torch.tensor([torch.nan, torch.inf, -torch.inf, -torch.inf, 0.0, -0.0, 1, 1])
    feats = choices[torch.randint(8, (24, 4), generator=generator())]
    return scattered(24, 4, (2, 2, 3), reduce_type) | {"feats": feats}


def _with_coors(factor: int, offset: int) -> dict[str, Any]:
    call = scattered(20, 3, (2, 2, 2), "max")
    return call | {"coors": call["coors"] * factor + offset}


ENTRIES = (
    Entry(
        mmcv.dynamic_scatter,
        (
            Sample("ordinary", partial(scattered, 10, 3, (1, 2, 2), "max")),
            Sample("sum", partial(scattered, 70, 3, (2, 2, 3), "sum")),
            Sample("mean of a batch", partial(scattered, 70, 5, (2, 1, 2, 3), "mean")),
            Sample("many channels", partial(scattered, 40, 33, (1, 2, 2), "max")),
            Sample("odd maxima", partial(_odd, "max")),
            Sample("odd sums", partial(_odd, "sum")),
            Sample("wide coordinates", partial(_with_coors, 2**30, 5)),
            Sample("all outside", partial(_with_coors, 1, -2)),
            Sample("many points", partial(scattered, 20_000, 64, (2, 1, 20, 20), "max"), large=True),
            Sample("no channels", partial(scattered, 10, 0, (1, 2, 2), "mean")),
            Sample("no points", partial(scattered, 0, 3, (1, 2, 2), "max"), launches=False),
        ),
        (
            BadCall("feats", torch.ones(10)),
            BadCall("feats", torch.ones(10, 3, dtype=torch.int32), TypeError),
            BadCall("coors", torch.ones(10, 3), TypeError),
            BadCall("coors", torch.ones(9, 3, dtype=torch.int32)),
            BadCall("coors", torch.ones(10, 0, dtype=torch.int32)),
            BadCall("reduce_type", "min"),
        ),
        differentiable=("feats",),
        syncs=1,
    ),
)
