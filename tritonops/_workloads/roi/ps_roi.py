"""Position-sensitive pooling beside torchvision, as R-FCN's head calls it on 21 and 81 classes."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import clustered_boxes, generator, labels
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def inner_proposals(count: int, stride: int) -> list[Tensor]:
    """Boxes of two 800 x 1344 images, clear of the map's last cells, where `ps_roi_pool`'s gradients differ."""
    boxes = clustered_boxes(count).clamp(max=1344 - 3 * stride)
    boxes[:, 1::2] = boxes[:, 1::2].clamp(max=800 - 3 * stride)
    images = labels(count, 2)
    return [boxes[(images == image) & (boxes[:, 2:] > boxes[:, :2]).all(1)] for image in range(2)]


def whole_bin_rois(count: int) -> Tensor:
    """[count, 5] RoIs whose 7 x 7 bins are whole cells of stride 16, where MXNet's rule is torchvision's."""
    rng = generator()
    sides = 7 * torch.randint(1, 5, (count, 2), generator=rng)
    corners = (torch.rand(count, 2, generator=rng) * (torch.tensor([82, 48]) - sides)).floor()
    return torch.cat([torch.zeros(count, 1), 16 * corners, 16 * (corners + sides) - 1], 1)


def deformable_by_grid_sample(data: Tensor, rois: Tensor, trans: Tensor) -> Tensor:
    """For one image and one class of offsets: each bin's channels are an image of `grid_sample`'s batch."""
    start, length = rois[:, 1:3] / 16 - 0.5, (rois[:, 3:] + 1 - rois[:, 1:3]) / 16
    bins, samples = (torch.cartesian_prod(*[torch.arange(n, device=data.device)] * 2).flip(1) for n in (7, 4))
    shifts = trans.flatten(2).permute(2, 0, 1) * 0.1 * length
    points = (start + bins[:, None] * (length / 7) + shifts)[:, :, None] + samples * (length / 28)[:, None]
    last = torch.stack([torch.full_like(start[0, 0], size - 1) for size in data.shape[:1:-1]])
    on_map = ((points >= -0.5) & (points <= last + 0.5)).all(-1)[:, None]
    planes = data[0].unflatten(0, (-1, 49)).transpose(0, 1)
    values = torch.nn.functional.grid_sample(planes, 2 * points / last - 1, padding_mode="border", align_corners=True)
    return ((values * on_map).sum(-1) / on_map.sum(-1).clamp(min=1)).permute(2, 1, 0).unflatten(2, (7, 7))


def _position_sensitive(op: str, classes: int) -> Race:
    args = feature_map(2, classes * 49, 50, 84), inner_proposals(512, 16), 7, 1 / 16
    return Race(getattr(tritonops, op), getattr(torchvision.ops, op), args)


def _psroi_pooling() -> Race:
    return Race(
        lambda data, rois: tritonops.psroi_pooling(data, rois, 1 / 16, 21, 7),
        lambda data, rois: torchvision.ops.ps_roi_pool(data, rois, 7, 1 / 16),
        (feature_map(1, 21 * 49, 50, 84), whole_bin_rois(300)),
    )


def _deformable() -> Race:
    def ours(data: Tensor, rois: Tensor, trans: Tensor) -> Tensor:
        return tritonops.deformable_psroi_pooling(data, rois, trans, 1 / 16, 21, 7, 7, 7, 4, 0.1)

    rois = whole_bin_rois(300)
    # Shifts by odd eighths of a cell keep the samples off the cells' borders, where rounding would choose the slope.
    shifts = (2 * torch.randint(-4, 4, (300, 2, 7, 7), generator=generator()) + 1) / 8
    trans = shifts / (0.1 * (rois[:, 3:] + 1 - rois[:, 1:3]) / 16)[..., None, None]
    return Race(ours, deformable_by_grid_sample, (feature_map(1, 21 * 49, 50, 84), rois, trans))


WORKLOADS = (
    *(
        Workload(
            op,
            "R-FCN R101",
            f"up to 512 RoIs in {classes} classes",
            partial(_position_sensitive, op, classes),
            wrt=(0,),
        )
        for op in ("ps_roi_pool", "ps_roi_align")
        for classes in (21, 81)
    ),
    Workload("psroi_pooling", "R-FCN R101", "300 RoIs in 21 classes", _psroi_pooling, wrt=(0,)),
    Workload(
        "deformable_psroi_pooling",
        "Deformable R-FCN R101",
        "300 RoIs in 21 classes",
        _deformable,
        peer="grid_sample",
        compiled=True,
        wrt=(0, 2),
    ),
)
