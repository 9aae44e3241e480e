"""Cases for marching cubes."""

from functools import partial
from math import inf, nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.marching_cubes import marching_cubes


def noise(*shape: int, **options: Any) -> dict[str, Any]:
    return {"vol_batch": torch.randn(shape, generator=generator()), **options}


def _on_the_level() -> dict[str, Any]:
    return {"vol_batch": noise(1, 4, 5, 6)["vol_batch"].round(), "isolevel": 0, "return_local_coords": False}


def _non_finite(isolevel: float | None) -> dict[str, Any]:
    volumes = spoiled(noise(2, 4, 5, 6)["vol_batch"], 0.3)
    volumes[1] = volumes[1].where(~volumes[1].isfinite(), nan)
    return {"vol_batch": volumes, "isolevel": isolevel}


ENTRIES = (
    Entry(
        marching_cubes,
        (
            Sample("noise", partial(noise, 2, 3, 4, 5)),
            Sample("in voxels", partial(noise, 1, 5, 3, 7, isolevel=0.25, return_local_coords=False)),
            Sample("one cell", partial(noise, 3, 2, 2, 2, isolevel=0)),
            Sample("on the level", _on_the_level),
            Sample("non-finite", partial(_non_finite, 0.1)),
            Sample("non-finite, own level", partial(_non_finite, None)),
            Sample("no surface", partial(noise, 2, 3, 3, 3, isolevel=1e300)),
            Sample("a side of 1", partial(noise, 2, 3, 1, 4), launches=False),
            Sample("no voxels", partial(noise, 2, 3, 0, 4), launches=False),
        ),
        (
            BadCall("vol_batch", torch.zeros(3, 4, 5)),
            BadCall("vol_batch", torch.zeros(1, 3, 4, 5, dtype=torch.int64), TypeError),
            BadCall("isolevel", nan),
            BadCall("isolevel", inf),
            BadCall("isolevel", torch.zeros((), requires_grad=True), TypeError),
            BadCall("isolevel", "0", TypeError),
        ),
        differentiable=("vol_batch",),
        syncs=1,
    ),
)
