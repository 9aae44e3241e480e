"""Proposals and multi-class NMS. Only `rpn_proposals` has a counterpart in torchvision; the other peers are what its
users write around `torchvision.ops`."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._workloads.nms import detections
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv, ultralytics

PYRAMID = [201600, 50400, 12600, 3150, 819]  # Faster R-CNN R50-FPN at 800 x 1344


def combined_by_class(boxes: Tensor, scores: Tensor, per_class: int, total: int) -> Tensor:
    columns = scores[0].t()
    kept = [column[torchvision.ops.nms(boxes[0, :, 0], column, 0.5)[:per_class]] for column in columns]
    return torch.cat(kept).topk(total).values


def soft_nms_in_torch(boxes: Tensor, scores: Tensor, selections: int, sigma: float) -> Tensor:
    scores, selected = scores.clone(), []
    for _ in range(selections):
        best = scores.argmax(0, keepdim=True)
        selected.append(scores[best])
        scores *= torch.exp(-(torchvision.ops.box_iou(boxes[best], boxes)[0] ** 2) / sigma)
        scores[best] = 0
    return torch.cat(selected)


def proposals_in_torch(cls_prob: Tensor, bbox_pred: Tensor, im_info: Tensor) -> Tensor:
    """The scores of MXNet's default layer, for maps without padding and boxes that aren't too small."""
    bases = torch.tensor([[23.0, 12], [16, 16], [11, 22]], device=cls_prob.device)
    sizes = (bases[:, None] * bases.new_tensor([4, 8, 16, 32])[:, None]).view(12, 2)
    rows, columns = (torch.arange(size, device=sizes.device) for size in cls_prob.shape[2:])
    centres = torch.cartesian_prod(rows, columns).flip(1)[:, None] * 16 + 7.5
    results = []
    for scores, deltas, info in zip(cls_prob[:, 12:], bbox_pred, im_info, strict=True):
        deltas = deltas.permute(1, 2, 0).reshape(-1, 12, 4)
        middle, half = centres + deltas[..., :2] * sizes, (deltas[..., 2:].exp() * sizes - 1) / 2
        scores, best = scores.permute(1, 2, 0).flatten().topk(6000)
        boxes = torch.cat([middle - half, middle + half], 2).view(-1, 4)[best]
        boxes = boxes.minimum(info[[1, 0, 1, 0]] - 1).clamp(min=0)
        boxes[:, 2:] += 1
        results.append(scores[torchvision.ops.nms(boxes, scores, 0.7)[:300]])
    return torch.cat(results)[:, None]


def yolo_by_image(prediction: Tensor) -> list[Tensor]:
    results = []
    for image in prediction.mT:
        score, label = image[:, 4:].max(1, keepdim=True)
        rows = torch.cat([torchvision.ops.box_convert(image[:, :4], "cxcywh", "xyxy"), score, label], 1)
        rows = rows[score[:, 0] > 0.25]
        results.append(rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)[:300]])
    return results


def _combined() -> Race:
    def same_scores(ours: Any, best: Tensor) -> None:
        torch.testing.assert_close(ours.nmsed_scores[0], best, rtol=0, atol=0)

    boxes, scores = detections(1917)[0].view(1, -1, 1, 4), inputs.distinct_scores(1917 * 90).view(1, -1, 90)
    return Race(tritonops.combined_non_max_suppression, combined_by_class, (boxes, scores, 100, 100), agree=same_scores)


def _tensorflow_soft_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, selections: int, sigma: float) -> Tensor:
        return tritonops.non_max_suppression_with_scores(boxes, scores, selections, soft_nms_sigma=sigma / 2)[1]

    return Race(ours, soft_nms_in_torch, (*detections(5000), 100, 0.5))


def _mmcv_soft_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, _selections: int, sigma: float) -> Tensor:
        return mmcv.soft_nms(boxes, scores, sigma=sigma, min_score=0, method="gaussian")[0][:, 4]

    return Race(ours, soft_nms_in_torch, (*detections(1000), 1000, 0.5))


def _mmcv_nms() -> Race:
    return Race(lambda *args: mmcv.nms(*args)[1], torchvision.ops.nms, (*detections(4819), 0.7))


def _mmcv_batched_nms() -> Race:
    def ours(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        return mmcv.batched_nms(boxes, scores, idxs, {"iou_threshold": iou_threshold})[1]

    return Race(ours, torchvision.ops.batched_nms, (*detections(5000), inputs.labels(5000, 80), 0.5))


def _proposal(op: str, images: int) -> Race:
    def ours(cls_prob: Tensor, bbox_pred: Tensor, im_info: Tensor) -> Tensor:
        return getattr(tritonops, op)(cls_prob, bbox_pred, im_info, rpn_min_size=0, output_score=True)[1]

    scores = inputs.distinct_scores(images * 24 * 50 * 84).view(images, 24, 50, 84)
    deltas = 0.2 * torch.randn(images, 48, 50, 84, generator=inputs.generator())
    return Race(ours, proposals_in_torch, (scores, deltas, torch.tensor([[800.0, 1344, 1]] * images)))


def _rpn(limit: int) -> Race:
    sizes, limits = [inputs.IMAGE_SIZE] * 2, {"testing": limit}

    @cache
    def network() -> Any:
        rpn = torchvision.models.detection.rpn.RegionProposalNetwork
        return rpn(None, None, 0.7, 0.3, 256, 0.5, limits, limits, 0.7).eval()

    def ours(objectness: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        return tritonops.rpn_proposals(objectness, deltas, anchors, sizes, PYRAMID, limit, limit)[1]

    def peer(objectness: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        boxes = network().box_coder.decode(deltas.flatten(0, 1), [anchors] * 2).view_as(deltas)
        return torch.stack(network().filter_proposals(boxes, objectness, sizes, PYRAMID)[1])

    count = sum(PYRAMID)
    logits = (8 * inputs.distinct_scores(2 * count) - 8).view(2, count)
    deltas = 0.1 * torch.randn(2, count, 4, generator=inputs.generator())
    return Race(ours, peer, (logits, deltas, inputs.clustered_boxes(count)))


def _yolo() -> Race:
    boxes = tritonops.box_convert(detections(8400)[0], "xyxy", "cxcywh").t().expand(16, 4, -1)
    # About 300 anchors of an image pass, with distinct scores.
    scores = (2 * torch.randn(16, 80, 8400, generator=inputs.generator()) - 7.75).sigmoid()
    return Race(ultralytics.non_max_suppression, yolo_by_image, (torch.cat([boxes, scores], 1),))


_Soft = partial(Workload, peer="torch loop")
WORKLOADS = (
    Workload("combined_non_max_suppression", "SSD MobileNet 300", "1,917 boxes x 90 classes", _combined),
    _Soft("non_max_suppression_with_scores", "EfficientDet-D0", "soft, 5,000 boxes to 100", _tensorflow_soft_nms),
    _Soft("compat.mmcv.soft_nms", "Faster R-CNN R50-FPN", "1,000 boxes", _mmcv_soft_nms),
    Workload("compat.mmcv.nms", "Faster R-CNN R50-FPN", "4,819 proposals", _mmcv_nms),
    Workload("compat.mmcv.batched_nms", "RetinaNet R50-FPN", "5,000 boxes in 80 classes", _mmcv_batched_nms),
    *(
        Workload(op, "Faster R-CNN R101-C4", "50,400 anchors an image to 300", partial(_proposal, op, images))
        for op, images in (("proposal", 1), ("multi_proposal", 2))
    ),
    Workload("rpn_proposals", "Faster R-CNN R50-FPN", "2 x 268,569 anchors to 1,000", partial(_rpn, 1000)),
    Workload("rpn_proposals", "Faster R-CNN R50-FPN", "2 x 268,569 anchors to 2,000", partial(_rpn, 2000)),
    Workload("compat.ultralytics.non_max_suppression", "YOLOv8", "16 x 84 x 8,400", _yolo),
)
