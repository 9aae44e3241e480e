"""MXNet's proposal layer beside the same steps in torch."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases import inputs
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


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


def _proposal(op: str, images: int) -> Race:
    def ours(cls_prob: Tensor, bbox_pred: Tensor, im_info: Tensor) -> Tensor:
        return getattr(tritonops, op)(cls_prob, bbox_pred, im_info, rpn_min_size=0, output_score=True)[1]

    scores = inputs.distinct_scores(images * 24 * 50 * 84).view(images, 24, 50, 84)
    deltas = 0.2 * torch.randn(images, 48, 50, 84, generator=inputs.generator())
    return Race(ours, proposals_in_torch, (scores, deltas, torch.tensor([[800.0, 1344, 1]] * images)))


WORKLOADS = (
    *(
        Workload(op, "Faster R-CNN R101-C4", "50,400 anchors an image to 300", partial(_proposal, op, images))
        for op, images in (("proposal", 1), ("multi_proposal", 2))
    ),
)
