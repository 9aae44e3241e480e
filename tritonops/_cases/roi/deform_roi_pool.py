"""Cases for deformable RoI pooling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.roi.inputs import awkward_rois, feature_map, hostile_rois, seeded_rois
from tritonops.compat import mmcv


def pooling(
    shape: tuple[int, ...], rois: Callable[[], Tensor], bins: tuple[int, int], odd: float = 0.0, **options: Any
) -> dict[str, Any]:
    offset = spoiled(feature_map(len(rois()), 2, *bins, seed=1), odd)
    return {"input": feature_map(*shape), "rois": rois(), "offset": offset, "output_size": bins, **options}


_TWO = partial(seeded_rois, 2, 1, 4, 4)

ENTRIES = (
    Entry(
        mmcv.deform_roi_pool,
        (
            Sample(
                "ordinary", partial(pooling, (1, 2, 4, 7), partial(seeded_rois, 2, 1, 8, 14), (1, 2), spatial_scale=0.5)
            ),
            Sample(
                "awkward",
                partial(pooling, (1, 2, 4, 7), partial(awkward_rois, 4, 7), (2, 2), sampling_ratio=2),
                large=True,
            ),
            Sample("hostile", partial(pooling, (2, 2, 2, 3), partial(hostile_rois, 2, 2, 3), (2, 1)), large=True),
            Sample("odd offsets", partial(pooling, (1, 2, 4, 4), _TWO, (2, 3), 0.3, gamma=0.5)),
            Sample(
                "several blocks",
                partial(pooling, (2, 130, 9, 19), partial(seeded_rois, 3, 2, 9, 19), (9, 8)),
                large=True,
            ),
            Sample(
                "no offset",
                lambda: {"input": feature_map(1, 2, 4, 4), "rois": _TWO(), "offset": None, "output_size": 2},
            ),
            Sample("no rois", partial(pooling, (1, 2, 4, 4), partial(torch.empty, 0, 5), (2, 2)), launches=False),
            Sample("no channels", partial(pooling, (1, 0, 4, 4), _TWO, (2, 2)), launches=False),
            Sample("no cells", partial(pooling, (1, 2, 0, 4), _TWO, (2, 2))),
            Sample("no images", partial(pooling, (0, 2, 4, 4), _TWO, (2, 2))),
        ),
        (
            BadCall("input", torch.ones(2, 4, 7)),
            BadCall("rois", torch.ones(2, 4)),
            BadCall("offset", torch.ones(2, 2, 2, 1)),
            BadCall("offset", torch.ones(2, 2, 1, 2, dtype=torch.int64), TypeError),
            BadCall("output_size", 0),
            BadCall("spatial_scale", -1.0),
            BadCall("sampling_ratio", 65),
            BadCall("gamma", torch.inf),
        ),
        differentiable=("input", "offset"),
        stays_float32=("rois",),
    ),
)
