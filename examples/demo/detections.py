"""The stored detections and their file format."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

FORMAT_VERSION = 1
DETECTIONS_FILE = Path(__file__).with_name("detections.json")
PHOTO_FILE = Path(__file__).with_name("coffee.jpg")


@dataclass(frozen=True)
class Detections:
    boxes: Tensor  # [N, 4] as x1, y1, x2, y2 in the photograph's pixels
    scores: Tensor  # [N]
    labels: Tensor  # [N] indices into `classes`
    classes: list[str]
    model: str
    photo_credit: str

    def __len__(self) -> int:
        return len(self.boxes)


def load(path: Path = DETECTIONS_FILE) -> Detections:
    stored = json.loads(path.read_text())
    if stored.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} must have format_version {FORMAT_VERSION}, got {stored.get('format_version')!r}")
    rows = torch.tensor(stored["rows"], dtype=torch.float32).reshape(-1, 6)
    boxes, scores, labels = rows[:, :4].contiguous(), rows[:, 4].contiguous(), rows[:, 5].long()
    return Detections(boxes, scores, labels, stored["classes"], stored["model"], stored["photo_credit"])


def save(detections: Detections, path: Path = DETECTIONS_FILE) -> None:
    """Writes JSON with one detection a line, coordinates rounded to 2 decimals and scores to 6."""
    header = {
        "format_version": FORMAT_VERSION,
        "model": detections.model,
        "photo_credit": detections.photo_credit,
        "classes": detections.classes,
        "columns": ["x1", "y1", "x2", "y2", "score", "label"],
    }
    columns = detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist()
    rows = [[*(round(x, 2) for x in box), round(score, 6), label] for box, score, label in zip(*columns, strict=True)]
    fields = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in header.items())
    path.write_text("{\n" + fields + '"rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]\n}\n")
