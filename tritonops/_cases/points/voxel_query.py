"""Cases for the points within a radius, found through a grid."""

from functools import partial
from typing import Any

import torch

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled


def query(shape: tuple[int, ...], centres: int, reach: Any, radius: float, samples: int) -> dict[str, Any]:
    """A grid of `shape` with a point at half of its whole coordinates, and centres at those too, some just off it."""
    rng = generator()
    voxels = (torch.rand(shape, generator=rng) < 0.5).nonzero()
    voxels = voxels[torch.randperm(len(voxels), generator=rng)]
    grid = torch.full(shape, -1, dtype=torch.int32).index_put_(tuple(voxels.T), torch.arange(len(voxels)).int())
    cells = ((torch.rand(centres, 4, generator=rng) * 1.2 - 0.1) * torch.tensor(shape)).floor().int()
    positions = {"xyz": voxels[:, 1:].flip(1).float(), "new_xyz": cells[:, 1:].flip(1).float()}
    options = {"max_range": reach, "radius": radius, "nsample": samples}
    return options | positions | {"new_coords": cells, "point_indices": grid}


def _odd() -> dict[str, Any]:
    call = query((1, 3, 4, 5), 9, 2**30, torch.inf, 40)
    call["new_coords"][:2, 1], call["new_coords"][2, 3] = torch.tensor([-(2**31), 2**31 - 1]), 2**30 + 2
    return call | {"xyz": spoiled(call["xyz"][:-3]), "new_xyz": spoiled(call["new_xyz"], seed=1)}


ENTRIES = (
    Entry(
        tritonops.voxel_query,
        (
            Sample("on the sphere", partial(query, (2, 3, 4, 5), 5, (1, 1, 2), 2.0, 4)),
            Sample("long lists", partial(query, (1, 7, 8, 9), 4, 4, 6.0, 140)),
            Sample("odd points and cells", _odd),
            Sample("no voxels", partial(query, (1, 0, 2, 2), 2, 1, 2.0, 3)),
            Sample("no samples", partial(query, (1, 2, 2, 2), 2, 1, 2.0, 0), launches=False),
            Sample("no centres", partial(query, (1, 2, 2, 2), 0, 1, 2.0, 3), launches=False),
        ),
        (
            BadCall("max_range", (1, 1)),
            BadCall("max_range", -1),
            BadCall("radius", torch.nan),
            BadCall("nsample", -1),
            BadCall("xyz", torch.ones(9, 4)),
            BadCall("new_coords", torch.ones(5, 3, dtype=torch.int32)),
            BadCall("point_indices", torch.ones(3, 4, 5, dtype=torch.int32)),
        ),
    ),
)
