"""IoU and NMS of packed masks. A mask is compared only where it is set, with those whose spans meet its own."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.masks._words import Records, count_bits, records_of
from tritonops_reference.nms.nms import best_first

WORDS = 2**14  # that are gathered at a time, which stays in cache


def mask_iou(masks1: Array, masks2: Array, height: int, width: int, crowd: Array | None) -> Array:
    first, second = records_of(masks1, height, width), records_of(masks2, height, width)
    areas1, areas2 = first.areas.sum(axis=1), second.areas.sum(axis=1)
    ious = np.zeros((len(masks1), len(masks2)), np.float32)
    swapped = len(masks2) < len(masks1)  # the loop goes over the shorter list
    few, many = (second, first) if swapped else (first, second)
    everyone = np.arange(len(many.words))
    for mask in range(len(few.words)):
        rivals = np.flatnonzero(_most_shared(few, mask, many, everyone))
        shared, own = _shared(few, mask, many, rivals), np.full_like(rivals, mask)
        rows, columns = (rivals, own) if swapped else (own, rivals)
        union = areas1[rows] + areas2[columns] - shared
        ious[rows, columns] = shared / (union if crowd is None else np.where(crowd[columns], areas1[rows], union))
    return ious


def mask_nms(masks: Array, scores: Array, height: int, width: int, iou_threshold: float, labels: Array | None) -> Array:
    records = records_of(masks, height, width)
    areas, order, alive = records.areas.sum(axis=1), best_first(scores), np.ones(len(masks), bool)

    def too_much(mask: int, rivals: Array, shared: Array) -> Array:
        ious = shared / np.maximum(areas[mask] + areas[rivals] - shared, 1)
        return ious.astype(np.float32) > np.float32(iou_threshold)

    for rank, mask in enumerate(order):
        if alive[mask]:
            rivals = order[rank + 1 :]
            rivals = rivals[alive[rivals] if labels is None else alive[rivals] & (labels[rivals] == labels[mask])]
            rivals = rivals[too_much(mask, rivals, _most_shared(records, mask, records, rivals))]
            alive[rivals] = ~too_much(mask, rivals, _shared(records, mask, records, rivals))
    return order[alive[order]]


def _most_shared(own: Records, mask: int, others: Records, rivals: Array) -> Array:
    """A bound on `_shared`, from the bands' spans and areas alone."""
    meet = (others.firsts[rivals] < own.ends[mask]) & (own.firsts[mask] < others.ends[rivals])
    return (np.minimum(own.areas[mask], others.areas[rivals]) * meet).sum(axis=1)


def _shared(own: Records, mask: int, others: Records, rivals: Array) -> Array:
    """How many pixels the mask has in common with each of `rivals`."""
    shared = np.zeros(len(rivals), np.int64)
    if len(rivals):
        words = own.words[mask].view(np.uint64).ravel()  # two at a time
        theirs, places = others.words.view(np.uint64).reshape(len(others.words), -1), np.flatnonzero(words)
        words, step = words[places], max(WORDS // len(places), 1)
        for first in range(0, len(rivals), step):
            shared[first : first + step] = count_bits(theirs[rivals[first : first + step, None], places] & words)
    return shared
