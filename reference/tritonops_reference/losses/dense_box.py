"""The box loss of a dense head: complete IoU or ProbIoU, and the distribution focal loss."""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.boxes._gaussian_gradient import by_numbers, probiou_gradient
from tritonops_reference.boxes._gaussians import gaussians_of, probiou
from tritonops_reference.boxes.overlap import Boxes, overlap, overlap_slopes, weighted
from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array, compute_type

ANCHORS_PER_BLOCK = 1 << 12


@np.errstate(all="ignore")
def dense_box_loss(
    pred_bboxes: Array, target_bboxes: Array, weights: Array, pred_dist: Array | None, anchor_points: Array | None,
    min_variance: float, eps: float,
) -> tuple[Array, Array]:  # fmt: skip
    arrays = pred_bboxes, target_bboxes, weights, pred_dist, anchor_points
    dtype, iou_loss, dfl_loss = compute_type(*(array for array in arrays if array is not None)), 0.0, 0.0
    for used in _weighted_anchors(weights):
        box, target, weight = (array[used].astype(dtype) for array in (pred_bboxes, target_bboxes, weights))
        if box.shape[1] == 4:
            iou = overlap(_upright(box, eps), _upright(target, eps), "complete", eps, pad=eps)
        else:
            iou = probiou(gaussians_of(box, dtype, min_variance), gaussians_of(target, dtype, min_variance), eps)
        iou_loss += (weight * (1 - iou)).sum(dtype=np.float64)
        if pred_dist is not None and anchor_points is not None:
            log_p, shares = _distributions(pred_dist[used], anchor_points[used[1]], target)
            entropy = -np.where(shares == 0, 0, shares * log_p).sum(axis=0)
            dfl_loss += (weight * entropy.mean(axis=1)).sum(dtype=np.float64)
    return np.asarray(iou_loss, dtype), np.asarray(dfl_loss, dtype)


@np.errstate(all="ignore")
def dense_box_loss_backward(
    grad: Array, dfl_grad: Array, pred_bboxes: Array, target_bboxes: Array, weights: Array, pred_dist: Array | None,
    anchor_points: Array | None, min_variance: float, eps: float,
) -> tuple[Array, Array]:  # fmt: skip
    """The gradients of `pred_bboxes` and `pred_dist`. Without the latter, its gradient has no bins."""
    dtype = grad.dtype
    of_boxes = np.zeros(pred_bboxes.shape, dtype)
    of_logits = np.zeros((*weights.shape, 0) if pred_dist is None else pred_dist.shape, dtype)
    for used in _weighted_anchors(weights):
        box, target, weight = (array[used].astype(dtype) for array in (pred_bboxes, target_bboxes, weights))
        if box.shape[1] == 4:
            slopes = np.concatenate(overlap_slopes(_upright(box, eps), _upright(target, eps), "complete", eps, eps)).T
        else:
            own, other = gaussians_of(box, dtype, min_variance), gaussians_of(target, dtype, min_variance)
            slopes = by_numbers(probiou_gradient(own, other, np.ones_like(weight), eps), box, own)
        of_boxes[used] = weighted(slopes, -grad * weight[:, None])
        if pred_dist is not None and anchor_points is not None:
            log_p, shares = _distributions(pred_dist[used], anchor_points[used[1]], target)
            slopes = np.moveaxis(np.exp(log_p) - shares, 0, 2).reshape(len(box), -1)
            of_logits[used] = weighted(slopes, dfl_grad * weight[:, None] / 4)
    return of_boxes, of_logits


def _weighted_anchors(weights: Array) -> Iterator[tuple[Array, Array]]:
    """The images and anchors whose weight isn't 0, a block at a time."""
    image, anchor = np.divmod(np.flatnonzero(weights != 0), max(weights.shape[1], 1))
    for start in range(0, len(image), ANCHORS_PER_BLOCK):
        yield image[start : start + ANCHORS_PER_BLOCK], anchor[start : start + ANCHORS_PER_BLOCK]


def _upright(boxes: Array, eps: float) -> Boxes:
    """Ultralytics' complete IoU adds `eps` to the heights."""
    low, high = boxes.T[:2], boxes.T[2:]
    return Boxes(low, high, high - low + np.array([[0], [eps]], boxes.dtype))


def _distributions(logits: Array, points: Array, target: Array) -> tuple[Array, Array]:
    """Both [bins, N, 4]: the predicted log-probabilities, and each true distance shared between two bins."""
    logits = np.moveaxis(logits.reshape(len(target), 4, -1), 2, 0).astype(target.dtype, order="C")
    shifted, bins = logits - logits.max(axis=0), len(logits)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=0))
    distances = np.clip(_distances(points.astype(target.dtype), target), 0, bins - 1 - 0.01)
    return log_p, np.maximum(1 - np.abs(np.arange(bins, dtype=target.dtype)[:, None, None] - distances), 0)


def _distances(points: Array, boxes: Array) -> Array:
    """[N, 4]: from each point to its box's left, top, right and bottom, along the box's own axes."""
    offset = points - boxes[:, :2]
    if boxes.shape[1] == 4:
        return np.concatenate([offset, boxes[:, 2:] - points], axis=1)
    (dx, dy), (sin, cos) = offset.T, (part.astype(boxes.dtype) for part in sin_cos(boxes[:, 4]))
    inside = np.stack([dx * cos + dy * sin, dy * cos - dx * sin], axis=1)
    return np.concatenate([boxes[:, 2:4] / 2 + inside, boxes[:, 2:4] / 2 - inside], axis=1)
