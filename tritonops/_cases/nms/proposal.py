"""Cases for MXNet's RPN layer."""

from functools import partial
from math import inf, nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.proposal import multi_proposal, proposal


def maps(images: int, rows: int, columns: int, **options: Any) -> dict[str, Any]:
    """Four anchors a cell. Each image is a cell shorter than the one before, so the maps have padding."""
    rng = generator()
    return {
        "cls_prob": torch.rand(images, 8, rows, columns, generator=rng),
        "bbox_pred": 0.3 * torch.randn(images, 16, rows, columns, generator=rng),
        "im_info": torch.tensor([[16.0 * (rows - i), 16 * columns, 1 + i / 2] for i in range(images)]).view(-1, 3),
        "rpn_pre_nms_top_n": 30,
        "rpn_post_nms_top_n": 12,
        "rpn_min_size": 10,
        "scales": (1, 2.5),
        "ratios": (0.5, 2),
        "output_score": True,
        **options,
    }


def _non_finite(share: float) -> dict[str, Any]:
    arguments = maps(2, 4, 5, rpn_pre_nms_top_n=0, rpn_post_nms_top_n=80)
    return arguments | {name: spoiled(arguments[name], share) for name in ("cls_prob", "bbox_pred")}


def _bad_calls(images: int) -> tuple[BadCall, ...]:
    return (
        BadCall("cls_prob", torch.zeros(images, 4, 3, 4)),
        BadCall("cls_prob", torch.zeros(8, 3, 4)),
        *(BadCall("bbox_pred", torch.zeros(shape)) for shape in [(images, 8, 3, 4), (3, 16, 3, 4), (images, 16, 4, 3)]),
        *(BadCall("im_info", torch.zeros(shape)) for shape in [(2,), (3, 3), (images, 4), (1, 1, 3)]),
        BadCall("im_info", [[1, 2, 3], [4]], TypeError),
        BadCall("rpn_pre_nms_top_n", 1.5, TypeError),
        BadCall("rpn_post_nms_top_n", 0),
        BadCall("threshold", 1.5),
        BadCall("rpn_min_size", -1),
        *(BadCall("scales", scales) for scales in [(), (1, 0), (1, inf), (1, 2, 3), tuple(range(1, 200))]),
        BadCall("ratios", 1, TypeError),
        BadCall("ratios", torch.tensor(1.0), TypeError),
        BadCall("feature_stride", 0),
    )


ENTRIES = (
    Entry(
        multi_proposal,
        (
            Sample("two images", partial(maps, 2, 3, 4)),
            Sample("iou loss", partial(maps, 1, 5, 3, iou_loss=True, output_score=False)),
            Sample("one cell", partial(maps, 1, 1, 1)),
            Sample("several blocks", partial(maps, 1, 5, 13, rpn_pre_nms_top_n=257, rpn_post_nms_top_n=129)),
            Sample("non-finite", partial(_non_finite, 0.1)),
            Sample("nothing finite", lambda: maps(1, 2, 2) | {"cls_prob": torch.full((1, 8, 2, 2), nan)}),
            Sample("odd sizes", lambda: maps(3, 2, 2) | {"im_info": [[nan, 32, 1], [inf, -5, 1], [32, 32, inf]]}),
            Sample("no images", partial(maps, 0, 3, 4), launches=False),
        ),
        _bad_calls(2),
    ),
    Entry(
        proposal,
        (Sample("one image", partial(maps, 1, 3, 4)),),
        (*_bad_calls(1), BadCall("cls_prob", torch.zeros(2, 8, 3, 4))),
    ),
)
