"""NMS under the rules of earlier releases. Today's is `non_max_suppression` itself."""

from typing import Any

import torch
from torch import Tensor

from tritonops.ops.yolo import non_max_suppression


def applies(prediction: Any, *_args: Any, **options: Any) -> bool:
    """Ultralytics' detections have a gradient, which saliency maps use.

    Before 8.4.174 a rotated box was also suppressed at an IoU equal to the threshold, which shows at 0.
    """
    is_at_zero = options.get("rotated") and options.get("iou_thres") == 0
    return not (is_at_zero or (torch.is_grad_enabled() and _output(prediction).requires_grad))


def in_the_heads_type(prediction: Any, **options: Any) -> Any:
    """Before 8.4.146, the rows of a head that needs no NMS kept their type."""
    result = non_max_suppression(prediction, **options)
    if not _is_end_to_end(prediction, options):
        return result
    rows = result[0] if isinstance(result, tuple) else result
    rows[:] = [image.to(_output(prediction).dtype) for image in rows]
    return result


def has_only_a_threshold(prediction: Any, **options: Any) -> bool:
    """Before 8.4.96 such rows came without indices, and before 8.4.91 they were cut before classes were chosen."""
    has_more = options.get("return_idxs") or options.get("classes") is not None
    return applies(prediction, **options) and not (has_more and _is_end_to_end(prediction, options))


def _is_end_to_end(prediction: Any, options: dict[str, Any]) -> bool:
    return options.get("end2end") or _output(prediction).shape[-1] == 6


def _output(prediction: Any) -> Tensor:
    return prediction[0] if isinstance(prediction, list | tuple) else prediction
