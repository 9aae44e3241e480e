"""Cases for connected components."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.masks.inputs import extremes, logits, noise, spiral
from tritonops._cases.masks.packed_masks import DENSE_TYPES, packed
from tritonops.ops.components import connected_components


def _labelling(make: Callable[..., Tensor], *shape: int, connectivity: int = 8) -> Callable[[], dict[str, Any]]:
    return lambda: {"masks": make(*shape), "connectivity": connectivity}


ENTRIES = (
    Entry(
        connected_components,
        (
            Sample("ellipses", _labelling(logits, 2, 20, 14)),
            Sample("noise", lambda: {"masks": packed(noise(1, 35, 67, 0.4))}),
            Sample("spiral", _labelling(spiral, 35, 9, connectivity=4)),
            Sample("extremes", _labelling(extremes, 32, 3)),
            Sample("large noise", _labelling(noise, 2, 500, 601, connectivity=4), large=True),
            Sample("large spiral", _labelling(spiral, 500, 601), large=True),
            Sample("no pixels", _labelling(noise, 2, 0, 3), launches=False),
            Sample("no masks", _labelling(noise, 0, 3, 3), launches=False),
        ),
        (BadCall("masks", torch.zeros(20, 14)), BadCall("connectivity", 6), BadCall("connectivity", "8", TypeError)),
        dtypes=DENSE_TYPES,
    ),
)
