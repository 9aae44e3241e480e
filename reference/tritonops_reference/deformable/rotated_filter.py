"""Turned copies of a convolution's filters. In copy k, entry e of a filter moves to `indices[e, k] - 1`."""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.common.types import Array


def active_rotated_filter(input: Array, indices: Array) -> Array:
    (outputs, inputs, orientations, height, width), rotations = input.shape, indices.shape[3]
    filters = input.reshape(outputs, inputs, orientations * height * width)
    out = np.zeros((outputs, rotations, *filters.shape[1:]), input.dtype)
    for rotation, sources, targets in _moves(indices):
        out[:, rotation][..., targets] = filters[..., sources]
    return out.reshape(outputs * rotations, inputs * orientations, height, width)


@np.errstate(all="ignore")
def active_rotated_filter_backward(grad: Array, indices: Array) -> Array:
    orientations, height, width, rotations = indices.shape
    outputs, inputs = len(grad) // rotations, grad.shape[1] // orientations
    copies = grad.reshape(outputs, rotations, inputs, orientations * height * width)
    result = np.zeros((outputs, *copies.shape[2:]))
    for rotation, sources, targets in _moves(indices):
        result[..., sources] += copies[:, rotation][..., targets]
    return result.reshape(outputs, inputs, orientations, height, width)


def _moves(indices: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each rotation, the entries that stay within the filter, and where they go."""
    for rotation, targets in enumerate(indices.reshape(-1, indices.shape[3]).T.astype(np.int64) - 1):
        sources = np.flatnonzero((targets >= 0) & (targets < len(targets)))
        yield rotation, sources, targets[sources]
