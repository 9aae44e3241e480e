"""Whole training steps with and without each patch, on models with random weights. Nothing is downloaded."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import tritonops
from tritonops._cases.inputs import clustered_boxes, generator, labels
from tritonops._workloads.peers import Library, torchvision
from tritonops._workloads.workload import Race, Workload

OBJECTS, CLASSES = 7, 80  # about COCO's mean for an image


def step(patch: Callable[[], Any], build: Callable[[], nn.Module], loss: Callable[..., Any], *batch: Any) -> Race:
    """Forward, `loss(model, *batch)`, backward and SGD. The learning rate is 0, so that every round is the same."""
    torch.manual_seed(0)
    model = build().train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

    def train(model: nn.Module, *batch: Any) -> Tensor:
        torch.manual_seed(0)  # a patch draws random numbers as its library does
        total = loss(model, *batch)
        total.backward()
        optimiser.step()
        optimiser.zero_grad()
        return total.detach()

    return Race(train, train, (model, *batch), agree=_same_loss, patch=patch)


def _same_loss(patched: Tensor, unpatched: Tensor) -> None:
    """An untrained model's scores nearly tie, so rounding may decide a match or a proposal."""
    torch.testing.assert_close(patched, unpatched, rtol=1e-2, atol=0)


def scene(images: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pixels, `[images, OBJECTS, 4]` corners, and `[images, OBJECTS]` classes."""
    boxes = clustered_boxes(images * OBJECTS, per_object=1, size=(side, side)).clamp(max=side)
    pixels = torch.rand(images, 3, side, side, generator=generator())
    return pixels, boxes.view(images, OBJECTS, 4), labels(images * OBJECTS, CLASSES).view(images, OBJECTS)


def _mask_rcnn(images: int, side: int, rois: int) -> Race:
    pixels, boxes, classes = scene(images, side)
    x1, y1, x2, y2 = boxes.permute(2, 0, 1)[..., None, None]
    x, y = torch.arange(side), torch.arange(side)[:, None]
    masks = ((x >= x1) & (x < x2) & (y >= y1) & (y < y2)).byte()
    targets = [{"boxes": boxes[i], "labels": classes[i] + 1, "masks": masks[i]} for i in range(images)]
    options = {"weights_backbone": None, "min_size": side, "max_size": side, "box_batch_size_per_image": rois}
    build = partial(torchvision.models.detection.maskrcnn_resnet50_fpn, **options)
    return step(
        tritonops.patch_torchvision, build, lambda model, *batch: sum(model(*batch).values()), list(pixels), targets
    )


def _rt_detr(images: int, side: int) -> Race:
    hf, (pixels, boxes, classes) = Library("transformers"), scene(images, side)
    centred = tritonops.box_convert(boxes / side, "xyxy", "cxcywh")
    targets = [{"class_labels": classes[i], "boxes": centred[i]} for i in range(images)]
    config = hf.RTDetrConfig(backbone_config=hf.RTDetrResNetConfig(out_indices=[2, 3, 4]), num_labels=CLASSES)

    def loss(model: nn.Module, pixels: Tensor, targets: list[dict[str, Tensor]]) -> Tensor:
        return model(pixel_values=pixels, labels=targets).loss

    return step(tritonops.patch_transformers, partial(hf.RTDetrForObjectDetection, config), loss, pixels, targets)


def _yolo(images: int, side: int) -> Race:
    pixels, boxes, classes = scene(images, side)
    batch = {
        "img": pixels,
        "batch_idx": torch.arange(images).repeat_interleave(OBJECTS).float(),
        "cls": classes.view(-1, 1).float(),
        "bboxes": tritonops.box_convert(boxes.view(-1, 4) / side, "xyxy", "cxcywh"),
    }

    def build() -> nn.Module:
        model = Library("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False)
        model.args = Library("ultralytics.cfg").get_cfg()
        return model

    return step(tritonops.patch_ultralytics, build, lambda model, batch: model.loss(batch)[0].sum(), batch)


def _mmdet_faster_rcnn(images: int, side: int, rois: int) -> Race:
    """Its unpatched step needs a compiled MMCV."""
    pixels, boxes, classes = scene(images, side)

    def build() -> nn.Module:
        with tritonops.patch_mmcv():
            settings = Library("mmengine.hub").get_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py")
            settings.model.train_cfg.rcnn.sampler.num = rois
            Library("mmengine.registry").init_default_scope("mmdet")
            return Library("mmdet.registry").MODELS.build(settings.model)

    def loss(model: Any, pixels: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
        shapes, samples = dict.fromkeys(("img_shape", "pad_shape"), (side, side)), []
        for own_boxes, own_classes in zip(boxes, classes, strict=True):
            truth = Library("mmengine.structures").InstanceData(bboxes=own_boxes, labels=own_classes)
            samples.append(Library("mmdet.structures").DetDataSample(gt_instances=truth, metainfo=shapes))
        return model.parse_losses(model.loss(pixels, samples))[0]

    return step(tritonops.patch_mmcv, build, loss, pixels, boxes, classes)


def _steps(
    library: str, model: str, make: Callable[..., Race], small: tuple[int, ...], real: tuple[int, ...], needs: str = ""
) -> Iterator[Workload]:
    """`small` suits a CPU. Both start with the number of images and their side."""
    for sizes in small, real:
        size, race = f"a training step, {sizes[0]} images of {sizes[1]} x {sizes[1]}", partial(make, *sizes)
        yield Workload(
            f"patch_{library}", model, size, race, peer="unpatched", slow=sizes is real, needs=needs or library
        )


WORKLOADS = (
    *_steps("torchvision", "Mask R-CNN R50-FPN", _mask_rcnn, (2, 128, 32), (2, 800, 512)),
    *_steps("transformers", "RT-DETR R50", _rt_detr, (2, 160), (4, 640)),
    *_steps("ultralytics", "YOLO11n", _yolo, (4, 256), (16, 640)),
    *_steps("mmcv", "Faster R-CNN R50-FPN", _mmdet_faster_rcnn, (2, 128, 32), (2, 800, 512), needs="mmdet"),
)
