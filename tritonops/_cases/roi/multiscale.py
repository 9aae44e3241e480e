"""Cases for RoIAlign on a pyramid. It sorts before `roi_align`, so its kernel is the one compiled for every target."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.roi import inputs
from tritonops._cases.roi.inputs import feature_map
from tritonops._cases.roi.roi_align import BAD_OPTIONS, Make


def _pyramid(rois: Callable[[], Any], **options: Any) -> Make:
    """Three levels of 16 x 20 images, which divide at the sides 4 and 8."""

    def make() -> dict[str, Any]:
        features = [feature_map(2, 2, *size, seed=seed) for seed, size in enumerate([(8, 10), (4, 5), (2, 3)])]
        levels = {"scales": [1 / 2, 1 / 4, 1 / 8], "canonical_scale": 8, "canonical_level": 3}
        return {"features": features, "rois": rois(), "output_size": 2, **levels, **options}

    return make


def _one_per_level() -> Tensor:
    return torch.tensor([[1, 3.3, 2.1, 15.2, 13.4], [0, 9.5, 1.2, 12.1, 4.4], [1, 0.7, 6.3, 7.4, 11.9]])


ENTRIES = (
    Entry(
        tritonops.multiscale_roi_align,
        (
            Sample("ordinary", _pyramid(_one_per_level, sampling_ratio=2)),
            Sample("adaptive_aligned", _pyramid(lambda: inputs.as_list(_one_per_level(), 2), aligned=True)),
            Sample("hostile", _pyramid(lambda: inputs.hostile_rois(2, 16, 20))),
            Sample("no_rois", _pyramid(lambda: torch.ones(0, 5)), launches=False),
        ),
        (
            BadCall("features", torch.ones(2, 2, 4, 4), TypeError),
            BadCall("features", []),
            BadCall("features", [torch.ones(2, 4, 4)] * 3),
            BadCall("features", [torch.ones(2, channels, 4, 4) for channels in (2, 2, 3)]),
            BadCall("features", [torch.ones(images, 2, 4, 4) for images in (2, 1, 2)]),
            BadCall("rois", torch.ones(1, 4)),
            BadCall("rois", [torch.ones(1, 4)] * 3),
            BadCall("output_size", 0),
            BadCall("scales", 0.5, TypeError),
            *(BadCall("scales", value) for value in ([0.5, 0.25], [0.5, 0.25, 0.1], [0, 0, 0], [inf] * 3)),
            BadCall("canonical_scale", 0),
            BadCall("canonical_level", 2.5, TypeError),
            BadCall("canonical_level", -5000),
            *BAD_OPTIONS,
        ),
        differentiable=("features",),
        stays_float32=("rois",),
    ),
)
