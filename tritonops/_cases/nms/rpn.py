"""Cases for proposals from a feature pyramid."""

from collections.abc import Sequence
from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, generator, spoiled
from tritonops.ops.rpn import rpn_proposals


def pyramid(images: int, levels: Sequence[int], **options: Any) -> dict[str, Any]:
    rng, count = generator(), sum(levels)
    logits = torch.randperm(images * count, generator=rng) * (8 / max(images * count, 1)) - 4
    return {
        "objectness": logits.view(images, count),
        "deltas": 0.1 * torch.randn(images, count, 4, generator=rng),
        "anchors": clustered_boxes(count, size=(128, 192), per_object=20),
        "image_sizes": torch.tensor([[128.0 - 16 * i, 192 - 32 * i] for i in range(images)]).view(-1, 2),
        "anchors_per_level": list(levels),
        "pre_nms_top_n": 15,
        "post_nms_top_n": 20,
        **options,
    }


def _non_finite() -> dict[str, Any]:
    arguments = pyramid(2, [60, 12], pre_nms_top_n=40, post_nms_top_n=60)
    return arguments | {name: spoiled(arguments[name], 0.08) for name in ("objectness", "deltas", "anchors")}


def _tied() -> dict[str, Any]:
    arguments = pyramid(1, [40, 20, 10])
    return arguments | {"objectness": (arguments["objectness"] / 4).round()}


ENTRIES = (
    Entry(
        rpn_proposals,
        (
            Sample("three levels", partial(pyramid, 2, [32, 16, 4])),
            Sample("filters", partial(pyramid, 2, [40, 10], score_threshold=0.7, min_size=12.0, nms_threshold=0.4)),
            Sample("ties", _tied),
            Sample("one anchor", partial(pyramid, 1, [1])),
            Sample("an empty level", partial(pyramid, 1, [0, 20, 0, 1])),
            *(Sample(f"{n} anchors", partial(pyramid, 1, [n - 9, 9])) for n in (512, 513, 2100)),
            Sample("non-finite", _non_finite),
            Sample("no images", partial(pyramid, 0, [8]), launches=False),
            Sample("no anchors", partial(pyramid, 2, [0]), launches=False),
        ),
        (
            BadCall("objectness", torch.zeros(2, 52, 1)),
            BadCall("deltas", torch.zeros(1, 52, 4)),
            BadCall("anchors", torch.zeros(51, 4)),
            BadCall("image_sizes", [(100, 100)]),
            *(BadCall("anchors_per_level", levels) for levels in ([], [32, 16], [53, -1], [1] * 52)),
            BadCall("anchors_per_level", 52, TypeError),
            BadCall("pre_nms_top_n", 0),
            BadCall("post_nms_top_n", 0),
            BadCall("nms_threshold", -1),
            BadCall("score_threshold", nan),
            BadCall("min_size", nan),
        ),
    ),
)
