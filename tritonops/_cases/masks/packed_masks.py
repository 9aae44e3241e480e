"""Cases for packing masks."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops._core.dtypes import FLOATS
from tritonops._core.routing import backend
from tritonops.ops.packed_masks import PackedMasks, pack_masks, unpack_masks

DENSE_TYPES = (*FLOATS, torch.bool, torch.uint8, torch.int64)


def packed(masks: Tensor) -> PackedMasks:
    with backend("reference"):
        return pack_masks(masks)


def _packing(make: Callable[..., Tensor], *shape: int, **options: Any) -> Callable[[], dict[str, Any]]:
    return lambda: {"masks": make(*shape), **options}


def _cropped() -> dict[str, Any]:
    boxes = torch.tensor([[1.5, 2, 19, 33.25], [0, 0, 30, 20]])
    return {"masks": 3 * torch.randn(2, 9, 7, generator=generator()), "size": (37, 22), "boxes": boxes}


def _odd_boxes() -> dict[str, Any]:
    boxes = [
        [50.0, 50, 60, 60],
        [-9, -9, 2, 2],
        [8, 8, 2, 2],
        [-1e30, -1e30, 1e30, 1e30],
        [nan, 0, 5, 5],
        [0, 0, inf, 5],
    ]
    return {"masks": torch.ones(6, 9, 11), "boxes": torch.tensor(boxes)}


def _odd_values(*shape: int) -> Tensor:
    return spoiled(logits(*shape))


def _unpacking(make: Callable[..., Tensor], *shape: int) -> Callable[[], dict[str, Any]]:
    return lambda: {"packed": packed(make(*shape))}


ENTRIES = (
    Entry(
        pack_masks,
        (
            Sample("resized and cropped", _cropped),
            Sample("enlarged", _packing(logits, 2, 16, 140, size=(66, 555), threshold=0.5)),
            Sample("reduced", _packing(logits, 1, 100, 300, size=(33, 41), threshold=-1)),
            Sample("on the threshold", _packing(partial(torch.full, (1, 3, 3), 0.1), size=(31, 29), threshold=0.1)),
            Sample("bool", _packing(noise, 2, 33, 259)),
            Sample("extremes", _packing(extremes, 32, 16)),
            Sample("odd values", _packing(_odd_values, 2, 6, 9, size=(13, 20))),
            Sample("odd boxes", _odd_boxes),
            Sample("no columns", _packing(noise, 2, 3, 0)),
            Sample("no rows", _packing(logits, 2, 3, 3, size=(0, 4)), launches=False),
            Sample("no masks", _packing(noise, 0, 3, 3, size=(5, 5)), launches=False),
        ),
        (
            BadCall("masks", torch.zeros(9, 7)),
            BadCall("masks", torch.zeros(2, 0, 7)),
            BadCall("size", 5),
            BadCall("size", (5, -1)),
            BadCall("size", (2**20, 2**20)),
            BadCall("threshold", nan),
            BadCall("boxes", torch.zeros(3, 4)),
        ),
        dtypes=DENSE_TYPES,
        stays_float32=("boxes",),
    ),
    Entry(
        unpack_masks,
        (
            Sample("noise", _unpacking(noise, 2, 35, 11)),
            Sample("wide", _unpacking(logits, 1, 9, 272)),
            Sample("extremes", _unpacking(extremes, 32, 5)),
            Sample("no pixels", _unpacking(noise, 2, 3, 0), launches=False),
            Sample("no masks", _unpacking(noise, 0, 3, 3), launches=False),
        ),
        (BadCall("packed", torch.zeros(2, 3, 3), TypeError),),
        dtypes=(torch.float32,),
    ),
)
