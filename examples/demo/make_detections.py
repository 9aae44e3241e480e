"""Makes the demo's photograph and detections: `python -m examples.demo.make_detections`.

Needs transformers, timm and scikit-image, and downloads the model. DETR is trained not to repeat itself within one
image, so the duplicates come from test-time augmentation: every view of the photograph finds the same objects again.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from examples.demo.detections import DETECTIONS_FILE, PHOTO_FILE, Detections, save

MODEL = "facebook/detr-resnet-50"
PHOTO_CREDIT = "Rachel Michetti, courtesy of Pikolo Espresso Bar, CC0 (skimage.data.coffee)"
SHORT_SIDES = (256, 320, 400, 512)
CROP_FRACTION = 0.85
MIN_SCORE = 0.01


@dataclass(frozen=True)
class View:
    window: tuple[int, int, int, int]
    mirrored: bool
    short_side: int


def views(width: int, height: int) -> Iterator[View]:
    """The whole photograph and its four corner crops, each mirrored and not, at every scale."""
    w, h = round(width * CROP_FRACTION), round(height * CROP_FRACTION)
    corners = [(x, y, x + w, y + h) for x in (0, width - w) for y in (0, height - h)]
    return itertools.starmap(View, itertools.product([(0, 0, width, height), *corners], (False, True), SHORT_SIDES))


def detect(model: Any, processor: Any, photo: Image.Image, view: View) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes in the photograph's pixels, scores and COCO labels."""
    crop = photo.crop(view.window)
    size = {"shortest_edge": view.short_side, "longest_edge": 2 * view.short_side}
    outputs = model(**processor(ImageOps.mirror(crop) if view.mirrored else crop, size=size, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, MIN_SCORE, [(crop.height, crop.width)])
    boxes = found["boxes"]
    if view.mirrored:
        boxes[:, [0, 2]] = crop.width - boxes[:, [2, 0]]
    return boxes + torch.tensor(view.window[:2] * 2), found["scores"], found["labels"]


@torch.inference_mode()
def main() -> None:
    Image.fromarray(skimage.data.coffee()).save(PHOTO_FILE, quality=90)
    photo = Image.open(PHOTO_FILE)
    model = AutoModelForObjectDetection.from_pretrained(MODEL).eval()
    processor = AutoImageProcessor.from_pretrained(MODEL)
    found = [detect(model, processor, photo, view) for view in tqdm(list(views(*photo.size)), unit="view")]
    boxes, scores, coco_labels = map(torch.cat, zip(*found, strict=True))
    present, labels = coco_labels.unique(return_inverse=True)
    classes = [model.config.id2label[label] for label in present.tolist()]
    save(Detections(boxes, scores, labels, classes, MODEL, PHOTO_CREDIT))
    print(f"{len(boxes)} boxes of {len(classes)} classes from {len(found)} views: {DETECTIONS_FILE}")


if __name__ == "__main__":
    main()
