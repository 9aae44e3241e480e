"""Convolution at chosen positions only."""

from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.types import Array, compute_type

PATCH_VALUES = 1 << 21  # gathered at once


@np.errstate(all="ignore")
def masked_conv2d(features: Array, mask: Array, weight: Array, bias: Array | None, padding: Sequence[int]) -> Array:
    dtype = compute_type(features, weight, weight if bias is None else bias)
    out = np.zeros((len(mask), len(weight), *mask.shape[1:]), dtype)
    if not out.size:
        return out
    padded = np.pad(features, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    patches = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
    filters, chosen = weight.reshape(len(weight), -1).T.astype(np.float64), np.array(np.nonzero(mask > 0))
    step = max(PATCH_VALUES // max(len(filters), 1), 1)
    for first in range(0, chosen.shape[1], step):
        image, y, x = chosen[:, first : first + step]
        out[image, :, y, x] = patches[image, :, y, x].reshape(len(y), -1) @ filters + (0 if bias is None else bias)
    return out
