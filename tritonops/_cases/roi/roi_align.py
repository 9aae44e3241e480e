from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.roi import inputs
from tritonops._cases.roi.inputs import feature_map, seeded_rois

Make = Callable[[], dict[str, Any]]
_SHAPE = (2, 3, 7, 9)


def _single(boxes: Callable[[], Any], shape: tuple[int, ...] = _SHAPE, **options: Any) -> Make:
    return lambda: {"input": feature_map(*shape), "boxes": boxes(), "output_size": (2, 3), **options}


def _few() -> Tensor:
    return seeded_rois(3, 2, 14, 18)


def _awkward() -> Tensor:
    return inputs.awkward_rois(7, 9)


def _hostile() -> Tensor:
    return inputs.hostile_rois(2, 7, 9)


def _channels_last() -> dict[str, Any]:
    arguments = _single(_few, (2, 8, 7, 9), spatial_scale=0.5)()
    return arguments | {"input": arguments["input"].contiguous(memory_format=torch.channels_last)}


def _non_finite_cells() -> dict[str, Any]:
    arguments = _single(lambda: torch.tensor([[0, 0, 0, 8, 6], [1, 0.3, 0.3, 7.7, 5.2]]), sampling_ratio=2)()
    arguments["input"][:, 0, 1, 1], arguments["input"][:, 1, 4, 6], arguments["input"][:, 2, 0, 0] = inf, nan, -inf
    return arguments


BAD_OPTIONS = (
    BadCall("sampling_ratio", 1.5, TypeError),
    BadCall("sampling_ratio", 65),
    BadCall("aligned", "yes", TypeError),
)

ENTRIES = (
    Entry(
        tritonops.roi_align,
        (
            Sample("ordinary", _single(_few, spatial_scale=0.5, sampling_ratio=2)),
            Sample("adaptive_aligned", _single(lambda: inputs.as_list(_few(), 2), spatial_scale=0.5, aligned=True)),
            Sample("channels_last", _channels_last),
            Sample("many_bins", _single(lambda: _few()[:1], output_size=(9, 14), spatial_scale=0.5, sampling_ratio=1)),
            Sample("several_tiles", _single(lambda: seeded_rois(2, 1, 6, 35), (1, 34, 6, 35), sampling_ratio=3)),
            Sample("split_tile", _single(lambda: seeded_rois(4, 1, 4, 9), (1, 2, 4, 9), output_size=14)),
            Sample("awkward", _single(_awkward)),
            Sample("awkward_aligned", _single(_awkward, sampling_ratio=2, aligned=True), peer_agrees=False),
            Sample("hostile", _single(_hostile, sampling_ratio=2, aligned=True), peer_agrees=False),
            Sample("non_finite_cells", _non_finite_cells, peer_agrees=False),
            Sample("no_rois", _single(lambda: torch.ones(0, 5)), launches=False),
            Sample("no_channels", _single(_few, (2, 0, 7, 9)), launches=False),
            Sample("no_cells", _single(_few, (2, 3, 0, 9)), peer_agrees=False),
            Sample("no_images", _single(_few, (0, 3, 7, 9)), peer_agrees=False),
        ),
        (*inputs.BAD_CALLS, *BAD_OPTIONS, BadCall("input", torch.ones(()).expand(1, 1, 1, 2**24 + 1))),
        "torchvision.ops:roi_align",
        ("input",),
        stays_float32=("boxes",),
    ),
)
