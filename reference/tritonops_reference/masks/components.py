"""Connected components, as those of a graph whose nodes are the runs of set pixels along the rows."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.masks._words import extent, groups, pixels_of, records_of


def connected_components(masks: Array, height: int, width: int, diagonal: bool) -> tuple[Array, Array]:
    records = records_of(masks, height, width)
    labels, areas = (np.zeros((len(masks), height, width), np.int32) for _ in range(2))
    for group in groups(len(masks), height * width):
        bands, columns = extent(records, group)
        pixels, top = pixels_of(records.words[group, bands, columns]), 32 * bands.start
        if not pixels.size:
            continue
        # With a clear border, no run reaches into the next row, and none touches the next mask.
        count, rows, breadth = pixels.shape
        framed = np.zeros((count, rows + 1, breadth + 1), bool)
        framed[:, 1:, 1:] = pixels
        edges = np.flatnonzero(np.diff(framed.ravel(), prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2]
        lengths = np.diff(edges, prepend=0, append=framed.size)  # of clear and set runs by turns

        roots, component = _components(len(starts), *_touching(starts, stops, lengths, breadth + 1, diagonal))
        row, column = np.divmod(starts[roots], breadth + 1)
        own_labels = (top + row % (rows + 1) - 1) * width + columns.start + column
        values = np.zeros(len(lengths), np.int32)
        for result, by_component in (labels, own_labels), (areas, np.bincount(component, lengths[1::2])):
            values[1::2] = by_component.astype(np.int32).take(component)
            target = result[group, top : top + rows, columns]
            target[:] = np.repeat(values, lengths).reshape(framed.shape)[:, 1 : 1 + target.shape[1], 1:]
    return labels, areas


def _touching(starts: Array, stops: Array, lengths: Array, pitch: int, diagonal: bool) -> tuple[Array, Array]:
    """All pairs of a run and one that touches it in the row above."""
    edges_passed = np.repeat(np.arange(len(lengths), dtype=np.uint32), lengths)  # at each pixel
    firsts = edges_passed.take(starts - (pitch + diagonal)).astype(np.intp) >> 1
    counts = ((edges_passed.take(stops - (1 + pitch - diagonal)) + 1) >> 1) - firsts
    lower = np.repeat(np.arange(len(starts)), counts)
    return lower, np.arange(len(lower)) + (firsts - (np.cumsum(counts) - counts))[lower]


def _components(count: int, first: Array, second: Array) -> tuple[Array, Array]:
    """The lowest node of each component that the edges make, and for each node the number of its component.

    Each node takes its lowest neighbour as a parent. The trees that this makes are the nodes of a smaller graph. Two
    such rounds at least halve the nodes that have an edge.
    """
    parents = np.arange(count)
    if not len(first):
        return parents, parents
    np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))
    while not np.array_equal(above := parents.take(parents), parents):
        parents = above
    is_root = parents == np.arange(count)
    roots, trees = np.flatnonzero(is_root), (np.cumsum(is_root) - 1).take(parents)
    first, second = trees.take(first), trees.take(second)
    between = np.flatnonzero(first != second)
    lowest, component = _components(len(roots), first[between], second[between])
    return roots[lowest], component.take(trees)
