"""Masks beside torchvision, at Mask R-CNN's sizes."""

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import IMAGE_SIZE, clustered_boxes, generator
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def masks_and_boxes() -> tuple[Tensor, Tensor]:
    return torch.rand(100, 1, 28, 28, generator=generator()), clustered_boxes(100, per_object=1)


def _paste() -> Race:
    peer = torchvision.models.detection.roi_heads.paste_masks_in_image
    return Race(tritonops.paste_masks, peer, (*masks_and_boxes(), IMAGE_SIZE))


def _bound_masks() -> Race:
    masks = tritonops.paste_masks(*masks_and_boxes(), IMAGE_SIZE, threshold=0.5)[:, 0]
    return Race(tritonops.masks_to_boxes, torchvision.ops.masks_to_boxes, (masks,))


WORKLOADS = (
    Workload("paste_masks", "Mask R-CNN R50-FPN", "100 masks on 800 x 1,344", _paste, wrt=(0,)),
    Workload("masks_to_boxes", "Mask R-CNN R50-FPN", "100 masks of 800 x 1,344", _bound_masks),
)
