"""Drawn discs and squares, and a Mask R-CNN that is small enough to learn them on a CPU."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, masks_to_boxes

CLASSES = ("background", "disc", "square")


def draw(size: tuple[int, int], objects: int) -> tuple[Tensor, dict[str, Tensor]]:
    """An image of noise with shapes on it, and its targets. It uses torch's global random state."""
    labels, radii = torch.randint(1, len(CLASSES), (objects,)), min(size) * (0.1 + 0.12 * torch.rand(objects, 1, 1))
    centres = radii + torch.rand(2, objects, 1, 1) * (torch.tensor(size).view(2, 1, 1, 1) - 2 * radii)
    dy, dx = torch.arange(size[0])[:, None] - centres[0], torch.arange(size[1]) - centres[1]
    masks = torch.where(labels[:, None, None] == 1, dy.hypot(dx), dy.abs().maximum(dx.abs())) < radii
    image = 0.2 * torch.rand(3, *size)
    for mask in masks:
        image[:, mask] = 0.4 + 0.6 * torch.rand(3, 1)
    return image, {"boxes": masks_to_boxes(masks), "labels": labels, "masks": masks.to(torch.uint8)}


class Backbone(nn.Module):
    """A pyramid with strides 4 and 8."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, out_channels, 5, 2, 2), nn.GroupNorm(2, out_channels), nn.SiLU())
            for inputs in (3, out_channels, out_channels)
        )
        self.pyramid = FeaturePyramidNetwork([out_channels] * 2, out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine = self.stages[1](self.stages[0](images))
        return self.pyramid(OrderedDict([("0", fine), ("1", self.stages[2](fine))]))


def anchors() -> AnchorGenerator:
    return AnchorGenerator(((16,), (28,)), ((1.0,),) * 2)


def pooler(bins: int) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1"], bins, 2, canonical_scale=24, canonical_level=3)


def box_parts(channels: int) -> dict[str, object]:
    return {
        "rpn_anchor_generator": anchors(),
        "box_roi_pool": pooler(5),
        "box_head": TwoMLPHead(channels * 25, 4 * channels),
        "box_predictor": FastRCNNPredictor(4 * channels, len(CLASSES)),
    }


def mask_rcnn(channels: int = 16, size: int = 64, **options: object) -> MaskRCNN:
    return MaskRCNN(
        Backbone(channels),
        min_size=size,
        max_size=2 * size,
        mask_roi_pool=pooler(7),
        mask_head=MaskRCNNHeads(channels, [channels], 1),
        mask_predictor=MaskRCNNPredictor(channels, channels, len(CLASSES)),
        **box_parts(channels),
        **options,
    )
