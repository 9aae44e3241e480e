"""pycocotools, on tensors."""

import numpy as np
import pytest
import torch

coco = pytest.importorskip("pycocotools.mask", reason="a GPU machine needn't have it; the dev extra does")


def coco_encode(masks):
    return coco.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy(), np.uint8))


def coco_iou(masks1, masks2, crowd=None):
    flags = [0] * len(masks2) if crowd is None else crowd.tolist()
    return torch.from_numpy(coco.iou(coco_encode(masks1), coco_encode(masks2), flags)).float()
