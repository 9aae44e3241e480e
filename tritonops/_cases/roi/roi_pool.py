"""Cases for RoI max pooling."""

from collections.abc import Callable
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.roi.inputs import BAD_CALLS, as_list, awkward_rois, feature_map, hostile_rois, seeded_rois
from tritonops.compat import mmcv
from tritonops.ops.roi_pool import roi_pool


def _call(
    shape: tuple[int, ...], boxes: Callable[[], Any], output_size: Any, spatial_scale: float = 1.0
) -> Callable[[], dict[str, Any]]:
    return lambda: {
        "input": feature_map(*shape),
        "boxes": boxes(),
        "output_size": output_size,
        "spatial_scale": spatial_scale,
    }


def _ties() -> dict[str, Any]:
    return {"input": feature_map(1, 3, 4, 11).round(), "boxes": seeded_rois(4, 1, 4, 11), "output_size": 1}


def _as_mmcv(*args: Any) -> Callable[[], dict[str, Any]]:
    return lambda: {"rois" if name == "boxes" else name: value for name, value in _call(*args)().items()}


ENTRIES = (
    Entry(
        roi_pool,
        (
            Sample("ordinary", _call((2, 3, 4, 7), lambda: seeded_rois(3, 2, 8, 14), (2, 2), 0.5)),
            Sample("list", _call((3, 2, 4, 4), lambda: as_list(seeded_rois(4, 2, 4, 4), 3), (1, 3))),
            Sample("ties", _ties),
            Sample("narrow_map", _call((1, 4, 6, 3), lambda: seeded_rois(3, 1, 6, 3), 2)),
            Sample("awkward", _call((1, 2, 6, 7), lambda: awkward_rois(6, 7), 2)),
            Sample("hostile", _call((2, 2, 4, 5), lambda: hostile_rois(2, 4, 5), 2), peer_agrees=False),
            Sample("several_blocks", _call((1, 130, 3, 9), lambda: seeded_rois(1, 1, 3, 9, seed=1), (2, 9))),
            Sample("no_rois", _call((1, 2, 4, 4), lambda: torch.empty(0, 5), 2), launches=False),
            Sample("no_channels", _call((1, 0, 4, 4), lambda: seeded_rois(2, 1, 4, 4), 2), launches=False),
            Sample("no_cells", _call((1, 2, 0, 4), lambda: seeded_rois(2, 1, 4, 4), 2), peer_agrees=False),
            Sample("no_images", _call((0, 2, 4, 4), lambda: seeded_rois(2, 1, 4, 4), 2), peer_agrees=False),
        ),
        (*BAD_CALLS, BadCall("input", torch.ones(()).expand(1, 1, 1, 2**24 + 1))),
        peer="torchvision.ops:roi_pool",
        differentiable=("input",),
        stays_float32=("boxes",),
    ),
    Entry(
        mmcv.roi_pool,
        (
            Sample("ordinary", _as_mmcv((1, 3, 4, 7), lambda: seeded_rois(2, 1, 8, 14), (2, 2), 0.5)),
            Sample("awkward", _as_mmcv((1, 2, 4, 7), lambda: awkward_rois(4, 7), 2)),
            Sample("hostile", _as_mmcv((2, 2, 4, 5), lambda: hostile_rois(2, 4, 5), 2), large=True),
            Sample("no_rois", _as_mmcv((1, 2, 4, 4), lambda: torch.empty(0, 5), 2), launches=False),
        ),
        (BadCall("rois", torch.ones(1, 4)), BadCall("output_size", 0), BadCall("spatial_scale", -1.0)),
        differentiable=("input",),
        stays_float32=("rois",),
    ),
)
