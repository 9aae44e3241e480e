"""Cases for RoIAlign's `pool_mode="max"`. They come first in MMCV's `roi_align`, whose mean has cases of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.roi.inputs import awkward_rois, feature_map, hostile_rois, seeded_rois
from tritonops.compat import mmcv


def _call(
    shape: tuple[int, ...], rois: Callable[[], Tensor], bins: Any, change: Callable[[Tensor], Tensor] = torch.clone,
    **options: Any,
) -> Callable[[], dict[str, Any]]:  # fmt: skip
    return lambda: (
        {"input": change(feature_map(*shape)), "rois": rois(), "output_size": bins, "pool_mode": "max"} | options
    )


_TWO = partial(seeded_rois, 2, 1, 4, 7)

ENTRIES = (
    Entry(
        mmcv.roi_align,
        (
            Sample("max", _call((1, 2, 4, 7), _TWO, (1, 2))),
            Sample("mean", _call((1, 2, 4, 7), _TWO, (1, 2), pool_mode="avg")),
            Sample("ties", _call((1, 3, 4, 7), partial(awkward_rois, 4, 7), 1, torch.relu, sampling_ratio=3)),
            Sample("not aligned", _call((1, 2, 4, 7), _TWO, 2, aligned=False, spatial_scale=0.5)),
            Sample("odd values", _call((1, 4, 4, 7), _TWO, 2, partial(spoiled, share=0.3))),
            Sample("hostile", _call((2, 2, 2, 3), partial(hostile_rois, 2, 2, 3), 2), large=True),
            Sample("several blocks", _call((2, 130, 9, 19), partial(seeded_rois, 3, 2, 9, 19), (9, 8)), large=True),
            Sample("no rois", _call((1, 2, 4, 4), partial(torch.empty, 0, 5), 2), launches=False),
            Sample("no channels", _call((1, 0, 4, 4), _TWO, 2), launches=False),
            Sample("no cells", _call((1, 2, 0, 4), _TWO, 2)),
            Sample("no images", _call((0, 2, 4, 4), _TWO, 2)),
        ),
        (BadCall("rois", torch.ones(1, 6)), BadCall("pool_mode", "sum"), BadCall("output_size", 2**13 + 1)),
        differentiable=("input",),
        stays_float32=("rois",),
    ),
)
