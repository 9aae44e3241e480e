"""Cases for run-length encoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.masks.inputs import extremes, logits, noise
from tritonops._cases.masks.packed_masks import DENSE_TYPES, packed
from tritonops._core.routing import backend
from tritonops.ops.rle import decode_rle, encode_rle

CPU = torch.device("cpu")


def encoded(masks: Tensor) -> list[dict[str, Any]]:
    with backend("reference"):
        return encode_rle(masks)


def _encoding(make: Callable[..., Tensor], *shape: int) -> Callable[[], dict[str, Any]]:
    return lambda: {"masks": make(*shape)}


def _decoding(make: Callable[..., Tensor], *shape: int) -> Callable[[], dict[str, Any]]:
    return lambda: {"rles": encoded(make(*shape)), "device": CPU}


def _spellings() -> dict[str, Any]:
    return {"rles": [{"size": [2, 3], "counts": counts} for counts in ("123", [0, 0, 1, 2, 0, 0, 3, 0])], "device": CPU}


ENTRIES = (
    Entry(
        encode_rle,
        (
            Sample("ellipses", _encoding(logits, 2, 35, 14)),
            Sample("noise", lambda: {"masks": packed(noise(1, 33, 67))}),
            Sample("extremes", _encoding(extremes, 32, 17)),
            Sample("no pixels", _encoding(noise, 2, 0, 3)),
            Sample("no masks", _encoding(noise, 0, 3, 3), launches=False),
        ),
        (BadCall("masks", torch.zeros(35, 14)),),
        dtypes=DENSE_TYPES,
        compiles=False,
        syncs=2,
    ),
    Entry(
        decode_rle,
        (
            Sample("ellipses", _decoding(logits, 2, 35, 14)),
            Sample("noise", _decoding(noise, 1, 33, 259)),
            Sample("extremes", _decoding(extremes, 32, 17)),
            Sample("a string and a list", _spellings),
            Sample("no pixels", _decoding(noise, 2, 3, 0)),
            Sample("no masks", _decoding(noise, 0, 3, 3), launches=False),
        ),
        (
            BadCall("rles", "123", TypeError),
            BadCall("rles", [{"size": [2, 3], "counts": "124"}]),
            BadCall("device", "abacus"),
        ),
        dtypes=(torch.float32,),
        compiles=False,
    ),
)
