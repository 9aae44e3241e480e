"""IoU and its variants, for all pairs of two sets of boxes."""

from torch import Tensor

from tritonops._core.checks import check_broadcast, check_choice, check_tensor, checked_float
from tritonops._core.wrapper import operator
from tritonops.ops import _onnx
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix, swapped
from tritonops.ops.boxes import COORDINATES, ROTATED_FORMATS, UPRIGHT_FORMATS
from tritonops.ops.rotated import rotated_overlap

_FORMATS = UPRIGHT_FORMATS + ROTATED_FORMATS


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Intersection over union of every pair, upright or rotated.

    It is exactly `intersection / (area1 + area2 - intersection)` in IEEE arithmetic, the number that NMS compares
    with its threshold. An empty union gives 0, and a NaN coordinate gives NaN.

    `"xyxyxyxy"` is a rectangle, not any quadrilateral. As in torchvision, the first two corners give its position,
    direction and width, and the distance from the second to the third gives its height. The fourth gets a gradient of
    0. Corners that are listed the other way round describe the mirror image across the first edge.

    Args:
        boxes1: [..., N, K], of any floating-point or integer type. K is 4, 5 or 8 as `fmt` demands.
        boxes2: [..., M, K]. The leading dimensions of the two broadcast.
        fmt: The format of both, as in `box_convert`: `"xyxy"`, `"xywh"` or `"cxcywh"` for upright boxes, and `"xywhr"`,
            `"cxcywhr"` (in degrees, counter-clockwise in the image) or `"xyxyxyxy"` for rotated ones.

    Returns:
        [..., N, M], float64 if either input is and float32 otherwise. Differentiable in both inputs.
    """
    check_choice("fmt", fmt, _FORMATS)
    return _checked_overlap(boxes1, boxes2, "iou", fmt, 0.0)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """IoU less the uncovered fraction of the pair's enclosing box.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "generalized", "xyxy", 0.0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """IoU less a penalty for the distance between the centres.

    The penalty is the squared distance over the squared diagonal of the pair's enclosing box.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.
        eps: Added to the squared diagonal.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "distance", "xyxy", checked_float("eps", eps, 0))


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`distance_box_iou` less `alpha * v`, a penalty for unlike aspect ratios.

    `v` is `(2 / pi * (atan(w1 / h1) - atan(w2 / h2))) ** 2`. `alpha` is `v / (1 - iou + v + eps)`, and counts as a
    constant in the gradient.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.
        eps: Added to the squared diagonal and to the denominator of `alpha`.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "complete", "xyxy", checked_float("eps", eps, 0))


def _checked_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    check_tensor("boxes1", boxes1, ..., "N", COORDINATES[fmt])
    check_tensor("boxes2", boxes2, ..., "M", COORDINATES[fmt])
    if boxes1.dim() > 2:
        check_broadcast("boxes1", boxes1, "boxes2", boxes2, 2)
    if fmt in ROTATED_FORMATS:
        return rotated_overlap(boxes1, boxes2, "union", fmt)
    return box_overlap(boxes1, boxes2, measure, fmt, eps)


@operator("boxes.overlap", "... _ 4, ... _ 4", onnx=_onnx.box_overlap)
def box_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    """Besides the public measures there are "first" and "second": the intersection over the area of that box."""
    return empty_matrix(boxes1, boxes2)


@operator("boxes.overlap", "... N M, ... N 4, ... M 4", kind="backward")
def _box_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], 4)


differentiate_each_set(
    box_overlap, _box_overlap_backward, lambda grad, measure, *options: (grad.mT, swapped(measure), *options)
)
