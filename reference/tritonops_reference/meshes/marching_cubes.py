"""Marching cubes.

Grid edges are numbered `3 * voxel + axis`, where `voxel` is the flat index of the lower end, counted through the whole
batch, and axis 0 is x. Every edge whose ends lie on opposite sides of the isolevel has one vertex, in that order.
"""

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.meshes._triangles import EDGES, TRIANGLES

SNAP = 1e-5
_TABLE = np.array([[*case, *[-1] * (15 - len(case))] for case in TRIANGLES], np.int8)


@np.errstate(all="ignore")
def marching_cubes(volumes: Array, isolevel: float | None, local: bool) -> list[Array]:
    """The whole batch's vertices, faces and crossed edges, each volume's range of values, then the meshes' sizes.

    Faces count vertices from the start of their own mesh. A size is an empty array of shape [vertices, faces, 0].
    """
    real = compute_type(volumes)
    ranges, shape = np.zeros((len(volumes), 2), real), volumes.shape[1:]
    all_edges, all_faces, sizes = [np.empty(0, np.int64)], [np.empty((0, 3), np.int64)], []
    for index, volume in enumerate(volumes):
        edges, faces = all_edges[0], all_faces[0]
        if min(shape) > 1:  # otherwise there are no cells
            ranges[index] = _finite_range(volume) if isolevel is None else isolevel
            edges, faces = _mesh(volume.astype(real, copy=False) < _levels(ranges[index]))
        all_edges.append(edges + 3 * index * volume.size)
        all_faces.append(faces)
        sizes.append(np.empty((len(edges), len(faces), 0), np.uint8))

    edges = np.concatenate(all_edges)
    low, high, axis = _ends(edges, volumes.shape)
    vertices = np.stack(low[:0:-1], axis=1).astype(real)
    vertices[np.arange(len(edges)), axis] += _crossing(volumes, low, high, ranges)[0]
    if local:
        vertices = 2 * vertices / (np.array(shape[::-1], real) - 1) - 1
    return [vertices, np.concatenate(all_faces), edges, ranges, *sizes]


@np.errstate(all="ignore")
def marching_cubes_backward(grad: Array, volumes: Array, edges: Array, ranges: Array, local: bool) -> Array:
    """The gradient of the volumes, with the isolevels held fixed."""
    low, high, axis = _ends(edges, volumes.shape)
    fraction, moves, rise = _crossing(volumes, low, high, ranges)
    along = grad[np.arange(len(edges)), axis]
    if local:
        along = 2 * along / (np.array(volumes.shape[:0:-1], grad.dtype)[axis] - 1)
    result = np.zeros(volumes.shape, grad.dtype)
    np.add.at(result, low, np.where(moves, along * (fraction - 1) / rise, 0))
    np.add.at(result, high, np.where(moves, along * -fraction / rise, 0))
    return result


def _finite_range(volume: Array) -> tuple[float, float]:
    finite = np.isfinite(volume)
    return volume.min(where=finite, initial=np.inf), volume.max(where=finite, initial=-np.inf)


def _levels(ranges: Array) -> Array:
    low, high = ranges[..., :1], ranges[..., 1:]
    return np.where(low == high, low, low / 2 + high / 2)[..., 0]


def _mesh(below: Array) -> tuple[Array, Array]:
    """The crossed edges of one volume, and its triangles as indices into them."""
    _, height, width = below.shape
    flags = below.view(np.uint8)
    crossed = np.zeros(below.shape, np.uint8)  # a bit for each axis
    crossed[:, :, :-1] = flags[:, :, :-1] ^ flags[:, :, 1:]
    crossed[:, :-1] += (flags[:, :-1] ^ flags[:, 1:]) * 2
    crossed[:-1] += (flags[:-1] ^ flags[1:]) * 4
    voxels = np.flatnonzero(crossed != 0)
    edges = (3 * voxels[:, None] + np.arange(3))[(crossed.ravel()[voxels, None] & [1, 2, 4]) != 0]

    cases = flags[:, :, :-1] + flags[:, :, 1:] * 2
    cases = cases[:, :-1] + cases[:, 1:] * 4
    cases = cases[:-1] + cases[1:] * 16
    z, y, x = np.unravel_index(np.flatnonzero((cases != 0) & (cases != 255)), cases.shape)
    corner_steps = [dx + width * (dy + height * dz) for dz in (0, 1) for dy in (0, 1) for dx in (0, 1)]
    edge_steps = np.array([3 * corner_steps[corner] + axis for corner, axis in EDGES])
    cell_edges = _TABLE[cases[z, y, x]]
    used = cell_edges >= 0
    cells = np.repeat((z * height + y) * width + x, used.sum(axis=1))
    return edges, np.searchsorted(edges, 3 * cells + edge_steps[cell_edges[used]]).reshape(-1, 3)


def _ends(edges: Array, shape: tuple[int, ...]) -> tuple[tuple[Array, ...], tuple[Array, ...], Array]:
    """The (volume, z, y, x) indices of each edge's two ends, and its axis."""
    voxel, axis = np.divmod(edges, 3)
    n, z, y, x = np.unravel_index(voxel, [max(size, 1) for size in shape])
    return (n, z, y, x), (n, z + (axis == 2), y + (axis == 1), x + (axis == 0)), axis


def _crossing(volumes: Array, low: tuple[Array, ...], high: tuple[Array, ...], ranges: Array) -> tuple[Array, ...]:
    """How far along its edge each vertex is, whether that varies with the values, and their difference."""
    first, second, level = (
        volumes[low].astype(ranges.dtype),
        volumes[high].astype(ranges.dtype),
        _levels(ranges)[low[0]],
    )
    snap = ranges.dtype.type(SNAP)
    rules = [
        (~np.isfinite(first) & ~np.isfinite(second), 0.5),
        (~np.isfinite(first), 1),
        (~np.isfinite(second) | (abs(level - first) < snap), 0),
        (abs(level - second) < snap, 1),
    ]
    conditions = [condition for condition, _ in rules]
    # Halving is exact, and keeps the difference of two huge values finite.
    fraction = (level / 2 - first / 2) / (second / 2 - first / 2)
    fraction = np.select(conditions, [fixed for _, fixed in rules], fraction).astype(ranges.dtype)
    return fraction, ~np.any(conditions, axis=0), second - first
