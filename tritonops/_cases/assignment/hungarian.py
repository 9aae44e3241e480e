"""Cases for the matching of a DETR's queries to its targets."""

from collections.abc import Sequence
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.ops.hungarian import hungarian_match


def prediction(
    layers: Sequence[int], queries: int, counts: Sequence[int], classes: int = 5, seed: int = 0, **options: Any
) -> dict[str, Any]:
    rng, images, targets = generator(seed), len(counts), max(counts, default=0)

    def boxes(*shape: int) -> Tensor:
        return torch.cat([torch.rand(*shape, 2, generator=rng), 0.05 + 0.3 * torch.rand(*shape, 2, generator=rng)], -1)

    return {
        "logits": 2 * torch.randn(*layers, images, queries, classes, generator=rng) - 2,
        "boxes": boxes(*layers, images, queries),
        "labels": torch.randint(classes, (images, targets), generator=rng),
        "target_boxes": boxes(images, targets),
        "counts": torch.tensor(counts, dtype=torch.int64),
        **options,
    }


def _non_finite(class_cost: str) -> dict[str, Any]:
    arguments = prediction((), 12, (6, 5), class_cost=class_cost)
    arguments["labels"][0, 1:3] = torch.tensor([-1, 5])
    return arguments | {name: spoiled(arguments[name], 0.1) for name in ("logits", "boxes", "target_boxes")}


ENTRIES = (
    Entry(
        hungarian_match,
        (
            Sample("two images", partial(prediction, (), 7, (3, 2))),
            Sample("layers, and an empty image", partial(prediction, (2,), 33, (9, 0), gamma=1.5, alpha=0.4)),
            Sample("softmax", partial(prediction, (), 7, (3, 2), 40, class_cost="softmax", cost_class=9)),
            Sample("more targets than queries", partial(prediction, (), 3, (5, 2))),
            Sample("non-finite", partial(_non_finite, "focal")),
            Sample("non-finite, softmax", partial(_non_finite, "softmax")),
            Sample("RT-DETR", partial(prediction, (7,), 300, (30, 4, 11, 0), 80), large=True),
            Sample("no targets", partial(prediction, (2,), 4, (0, 0)), launches=False),
            Sample("no queries", partial(prediction, (), 0, (2, 1)), launches=False),
        ),
        (
            BadCall("logits", torch.zeros(7, 5)),
            BadCall("boxes", torch.zeros(2, 6, 4)),
            BadCall("labels", torch.zeros(2, 3), TypeError),
            BadCall("target_boxes", torch.zeros(2, 4, 4)),
            BadCall("counts", [3, 4]),
            BadCall("counts", torch.tensor([1, 2, 3])),
            BadCall("cost_bbox", inf),
            BadCall("class_cost", "sigmoid"),
            BadCall("alpha", nan),
            BadCall("gamma", -1),
        ),
    ),
)
