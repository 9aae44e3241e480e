"""Cases for instance masks."""

from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, generator, spoiled
from tritonops._core.dtypes import FLOATS
from tritonops.ops.masks import masks_to_boxes, paste_masks


def instances(count: int, cells: tuple[int, int], size: tuple[int, int], **options: Any) -> dict[str, Any]:
    boxes = clustered_boxes(count, per_object=1, size=size) * 1.5 + torch.tensor([-3, -3, 0, 0])
    return {"masks": torch.rand(count, 1, *cells, generator=generator()), "boxes": boxes, "image_size": size, **options}


def _odd_boxes() -> dict[str, Any]:
    odd = torch.tensor([[50.0, 50, 60, 60], [-9, -9, -5, -5], [8, 8, 2, 2], [4, 4, 4, 4], [-1e9, -1e9, 1e9, 1e9]])
    arguments = instances(12, (2, 2), (9, 11))
    return arguments | {"boxes": torch.cat([odd, spoiled(arguments["boxes"][5:], 0.4)])}


def _blobs(count: int, height: int, width: int, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    masks = torch.rand(count, height, width, generator=generator()) < 3 / max(height * width, 1)
    masks[:1] = False
    return {"masks": masks.to(dtype)}


ENTRIES = (
    Entry(
        paste_masks,
        (
            Sample("values", partial(instances, 2, (3, 3), (10, 14))),
            Sample("threshold", partial(instances, 3, (7, 7), (33, 129), threshold=0.5)),
            Sample("negative threshold", partial(instances, 1, (2, 2), (5, 200), threshold=-1)),
            Sample("no padding", partial(instances, 1, (2, 33), (17, 300), padding=0)),
            Sample("odd boxes", _odd_boxes),
            Sample("no masks", partial(instances, 0, (3, 3), (4, 4)), launches=False),
        ),
        (
            BadCall("masks", torch.zeros(2, 3, 3)),
            BadCall("masks", torch.zeros(2, 1, 0, 3)),
            BadCall("boxes", torch.zeros(3, 4)),
            BadCall("image_size", 5),
            BadCall("image_size", (5, -1)),
            BadCall("padding", -1),
            BadCall("threshold", nan),
        ),
        differentiable=("masks",),
        stays_float32=("boxes",),
    ),
    Entry(
        masks_to_boxes,
        (
            Sample("blobs", partial(_blobs, 4, 9, 11)),
            Sample("bool", partial(_blobs, 3, 17, 129, torch.bool)),
            Sample("one pixel", partial(_blobs, 2, 1, 1)),
            Sample("no masks", partial(_blobs, 0, 3, 3), launches=False),
            Sample("no pixels", partial(_blobs, 2, 0, 3), launches=False, peer_agrees=False),
        ),
        (BadCall("masks", torch.zeros(9, 11)),),
        peer="torchvision.ops.masks_to_boxes",
        dtypes=(*FLOATS, torch.uint8, torch.int64),
    ),
)
