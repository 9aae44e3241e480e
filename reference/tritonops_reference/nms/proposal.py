"""MXNet's RPN layer. Its boxes are inclusive: one that spans pixels 0 to 15 is 16 wide."""

from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.exp import exp
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import Geometry, best_first, greedy


@np.errstate(all="ignore")
def multi_proposal(
    cls_prob: Array,
    bbox_pred: Array,
    im_info: Array,
    scales: Sequence[float],
    ratios: Sequence[float],
    feature_stride: int,
    min_size: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    iou_loss: bool,
) -> tuple[Array, Array]:
    """RoIs [B * post_nms_top_n, 5] and their scores."""
    real = compute_type(cls_prob, bbox_pred).type
    images, _, rows, columns = cls_prob.shape
    anchors = _anchor_sizes(feature_stride, scales, ratios).astype(real)
    # Candidates are numbered by row, then column, then anchor. Each pair below is (x, y).
    row, column, anchor = np.indices((rows, columns, len(anchors))).reshape(3, -1)
    cells, sizes = np.stack([column, row], 1).astype(real), anchors[anchor]
    stride = real(feature_stride)
    centres = (stride - real(1)) / real(2) + cells * stride

    rois = np.zeros((images, post_nms_top_n, 5), real)
    kept_scores = np.full((images, post_nms_top_n), -1, real)
    for image, (height, width, scale) in enumerate(im_info.astype(real)):
        scores = cls_prob[image, len(anchors) + anchor, row, column].astype(real)
        deltas = bbox_pred[image].transpose(1, 2, 0).reshape(-1, 4).astype(real)
        extent = np.array([width, height])
        boxes = np.maximum(np.minimum(_decode(centres, sizes, deltas, iou_loss), np.tile(extent - 1, 2)), 0)

        least = real(min_size) * scale
        small = (boxes[:, 2:] - boxes[:, :2] + 1 < least).any(axis=1)
        boxes[small] += np.array([-least, -least, least, least]) / 2
        sound = np.isfinite(scores) & np.isfinite(deltas).all(axis=1) & np.isfinite(boxes).all(axis=1)
        scores[small | (cells >= np.trunc(extent / stride)).any(axis=1)] = -1

        order = best_first(np.where(sound, scores, -np.inf), -np.inf)[:pre_nms_top_n]
        kept = greedy(boxes, order, iou_threshold, limit=post_nms_top_n, geometry=Geometry(inclusive=True))
        rois[image, :, 0] = image
        if len(kept):
            repeated = np.resize(kept, post_nms_top_n)
            rois[image, :, 1:], kept_scores[image] = boxes[repeated], scores[repeated]
    return rois.reshape(-1, 5), kept_scores.reshape(-1, 1)


def _anchor_sizes(stride: int, scales: Sequence[float], ratios: Sequence[float]) -> Array:
    """[A, 2] widths and heights. Each ratio's base anchor is rounded to whole pixels, in float32, and then scaled."""
    aspect = np.array(ratios, np.float32)
    width = np.floor(np.sqrt(np.floor(np.float32(stride * stride) / aspect)) + 0.5)
    bases = np.stack([width, np.floor(width * aspect + 0.5)], axis=1)
    return (bases[:, None] * np.array(scales, np.float32)[:, None]).reshape(-1, 2)


def _decode(centres: Array, sizes: Array, deltas: Array, iou_loss: bool) -> Array:
    if not iou_loss:
        centres, sizes = deltas[:, :2] * sizes + centres, exp(deltas[:, 2:]) * sizes
    boxes = np.concatenate([centres - (sizes - 1) / 2, centres + (sizes - 1) / 2], axis=1)
    return boxes + deltas if iou_loss else boxes
