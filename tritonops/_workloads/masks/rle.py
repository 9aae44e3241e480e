"""RLE beside pycocotools, with the copies that it needs from and to the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import tritonops
from tritonops._cases.masks.rle import encoded
from tritonops._workloads.masks.packed_masks import dense_masks, same_pixels
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload

coco = Library("pycocotools.mask")


def _encode_in_coco(masks: Tensor) -> list[dict[str, Any]]:
    return coco.encode(masks.mT.contiguous().cpu().numpy().view(np.uint8).T)


def _decode_in_coco(rles: list[dict[str, Any]], device: torch.device) -> Tensor:
    return torch.from_numpy(coco.decode(rles).T).to(device).mT.bool()


def _encode() -> Race:
    return Race(tritonops.encode_rle, _encode_in_coco, (dense_masks(100),))


def _decode() -> Race:
    arguments = encoded(dense_masks(100)), torch.device("cpu")
    return Race(tritonops.decode_rle, _decode_in_coco, arguments, agree=same_pixels)


WORKLOADS = (
    Workload("encode_rle", "Mask2Former", "100 masks of 800 x 1,344", _encode, peer="pycocotools"),
    Workload("decode_rle", "Mask2Former", "100 masks of 800 x 1,344", _decode, peer="pycocotools"),
)
