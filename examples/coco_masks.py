"""Goes from a model's mask logits to COCO results and their mAP, and makes no dense mask on the way.

The model first learns drawn shapes. `results_of` is the part to copy. pycocotools computes the mAP.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO  # type: ignore[import-untyped]
from pycocotools.cocoeval import COCOeval  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

import tritonops
from examples import shapes

SIZE, SHRINK, STRIDE = (256, 256), 4, 16  # the model sees a smaller image, and has a cell for every STRIDE pixels


def results_of(image_id: int, logits: Tensor, scores: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    masks = tritonops.pack_masks(logits, size=SIZE)
    kept = tritonops.mask_nms(masks, scores, 0.3, labels)
    found = zip(as_json(masks[kept]), scores[kept].tolist(), labels[kept].tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": label, "segmentation": rle, "score": score} for rle, score, label in found
    ]


def as_json(masks: tritonops.PackedMasks) -> list[dict[str, Any]]:
    return [rle | {"counts": rle["counts"].decode()} for rle in tritonops.encode_rle(masks)]


def annotations_of(image_id: int, target: dict[str, Tensor]) -> list[dict[str, Any]]:
    masks = tritonops.pack_masks(target["masks"])
    objects = zip(as_json(masks), masks.area().tolist(), target["labels"].tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": label, "segmentation": rle, "area": area, "iscrowd": 0}
        for rle, area, label in objects
    ]


def mean_average_precision(images: int, annotations: list[dict[str, Any]], results: list[dict[str, Any]]) -> float:
    if not results:  # pycocotools can't load an empty list
        return 0.0
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image, "height": SIZE[0], "width": SIZE[1]} for image in range(images)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(shapes.CLASSES) if label],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(evaluation.stats[0])


class Segmenter(nn.Module):
    """Each cell predicts its class and its object's centre. A cell's mask is the cells that agree on the centre."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = shapes.Backbone(32), nn.Conv2d(32, len(shapes.CLASSES) + 2, 3, padding=1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits [B, classes, h, w], and centres [B, 2, h, w] as (x, y) in cells."""
        features = self.backbone(functional.avg_pool2d(images, SHRINK))["0"]
        classes, offsets = self.head(features).split([len(shapes.CLASSES), 2], 1)
        y, x = (torch.arange(side, device=images.device) + 0.5 for side in offsets.shape[2:])
        return classes, offsets + torch.stack(torch.meshgrid(x, y, indexing="xy"))

    @torch.no_grad()
    def predict(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mask logits [100, h, w], scores [100] and labels [100]."""
        classes, centres = (output[0] for output in self(image[None]))
        scores, labels = classes.softmax(0)[1:].flatten(1).max(0)
        scores, cells = scores.topk(100)
        distances = (centres - centres.flatten(1).T[cells, :, None, None]).norm(dim=1)
        foreground = 1 - 2 * classes.softmax(0)[0]
        return torch.where(distances < 1.5, foreground, -foreground.abs()), scores, labels[cells] + 1


def training_sample() -> tuple[Tensor, Tensor, Tensor]:
    """An image, each class's share of each cell, and the centre of the cell's object."""
    image, target = shapes.draw(SIZE, 2)
    cover = functional.avg_pool2d(target["masks"].float(), STRIDE)
    share, owner = cover.max(0)
    classes = functional.one_hot(target["labels"][owner], len(shapes.CLASSES)).permute(2, 0, 1) * share
    classes[0] = 1 - share
    return image, classes, target["boxes"].view(-1, 2, 2).mean(1)[owner].permute(2, 0, 1) / STRIDE


def trained(steps: int, device: str) -> Segmenter:
    model = Segmenter().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in tqdm(range(steps), unit="step", leave=False):
        batch = zip(*(training_sample() for _ in range(8)), strict=True)
        images, classes, centres = (torch.stack(part).to(device) for part in batch)
        predicted_classes, predicted_centres = model(images)
        misplaced = (predicted_centres - centres).abs() * (1 - classes[:, :1])
        optimizer.zero_grad()
        (functional.cross_entropy(predicted_classes, classes) + misplaced.mean()).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument("--results", type=Path, help="a JSON file to write the results to")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, annotations, results = trained(options.steps, options.device), [], []
    for image_id in range(options.images):
        image, target = shapes.draw(SIZE, 2)
        annotations += annotations_of(image_id, target)
        results += results_of(image_id, *model.predict(image.to(options.device)))
    if options.results:
        options.results.write_text(json.dumps(results), encoding="utf-8")
    print(f"mask mAP {mean_average_precision(options.images, annotations, results):.3f}")


if __name__ == "__main__":
    main()
