"""Ultralytics' own `train`, `val`, `predict` and `export` on drawn shapes, with the patch and without."""

import csv
import json
import pickle
import sys
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

import tritonops
from tests.support.fresh_process import run_python
from tests.support.ultralytics_models import RT_DETR, patched, ultralytics
from tests.support.ultralytics_sandbox import sandboxed  # noqa: F401
from tests.support.ultralytics_worker import Trainer

SIDE = 128
COLOURS = ("red", "blue")
YOLO, DETR = {"task_aligned_assign", "dense_box_loss"}, {"hungarian_match", "ms_deform_attn"}


def draw_shapes(folder, task, size):
    """Four pictures of rectangles on noise, of which the last has none. Returns the data set's description."""
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for index, count in enumerate((2, 1, 2, 0)):
        picture, lines = PIL.Image.fromarray(random.integers(0, 128, (SIDE, SIDE, 3), np.uint8)), []
        for label in range(count):
            centre, sides = random.choice([0.375, 0.625], 2), size * random.uniform(0.9, 1.1, 2)
            corners = centre + sides * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
            PIL.ImageDraw.Draw(picture).polygon((SIDE * corners).ravel().tolist(), outline=COLOURS[label], width=9)
            numbers = corners.ravel() if task in ("segment", "obb") else [*centre, *sides]
            points = np.column_stack([corners, [2, 2, 1, 0]]).ravel() if task == "pose" else []
            lines.append(" ".join(map(str, [label, *numbers, *points])))
        picture.save(folder / "images" / f"{index}.png")
        (folder / "labels" / f"{index}.txt").write_text("\n".join(lines))
    description = {"path": str(folder), "train": "images", "val": "images", "names": COLOURS}
    (folder / "shapes.yaml").write_text(json.dumps(description | ({"kpt_shape": [4, 3]} if task == "pose" else {})))
    return folder / "shapes.yaml"


def load(name, source):
    return (ultralytics.RTDETR if name == RT_DETR else ultralytics.YOLO)(source)


def architecture(name, folder):
    if name != RT_DETR:
        return f"{name}.yaml"
    layers = ultralytics.nn.tasks.yaml_model_load(f"{name}.yaml")
    layers["head"][-1][-1] += [32, 336, 4, 2, 2, 32]  # width, queries, points, heads, layers, hidden width
    layers["scales"] = {"n": layers["scales"]["n"]}
    (folder / "narrow.yaml").write_text(json.dumps(layers))
    return str(folder / "narrow.yaml")


def adopt_batch_statistics(trainer):
    """Otherwise a model of two steps predicts the same everywhere, and its detections are a matter of ties."""
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.9


def train(name, **options):
    """Two steps. Returns the losses of each, and the checkpoint."""
    torch.manual_seed(0)
    model = load(name, architecture(name, options["data"].parent))
    model.add_callback("on_train_start", adopt_batch_statistics)
    options |= dict.fromkeys(("mosaic", "scale", "translate", "fliplr", "hsv_h", "hsv_s", "hsv_v", "warmup_epochs"), 0)
    model.train(epochs=2, optimizer="SGD", lr0=1e-4, nbs=4, amp=False, **options)
    rows = csv.DictReader(model.trainer.csv.read_text().splitlines())
    return [
        {key: float(value) for key, value in row.items() if key.startswith("train/")} for row in rows
    ], model.trainer.best


def use(name, weights, pictures, **options):
    """The validation's metrics, and the detections."""
    model = load(name, weights)
    metrics = model.val(conf=1e-6, rect=False, **options).results_dict
    del options["data"]
    results = model.predict(pictures, conf=1e-6, max_det=20, **options)
    return metrics, [(result.obb or result.boxes).data for result in results]


def exported(name, weights):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about Ultralytics' code
        return Path(load(name, weights).export(format="onnx", imgsz=SIDE, simplify=False, device="cpu")).read_bytes()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("yolo11n", YOLO),
        slow("yolo11n-obb", YOLO),
        slow("yolo11n-seg", YOLO),
        slow("yolo11n-pose", YOLO),
        slow("yolo26n", YOLO),
        slow(RT_DETR, DETR),
    ],
)
def test_train_val_predict_and_export(name, operators, tmp_path):
    onnx = pytest.importorskip("onnx")
    size = {RT_DETR: 0.2, "yolo26n": 0.5}.get(name, 0.68)  # near an untrained model's boxes, so that it finds some
    data = draw_shapes(tmp_path, ultralytics.nn.tasks.guess_model_task(f"{name}.yaml"), size)
    options = {"data": data, "imgsz": SIDE, "batch": 4, "device": "cpu", "plots": False, "project": tmp_path / "runs"}

    expected_losses, _ = train(name, **options)
    with patched() as ran:
        losses, best = train(name, **options)
    assert operators <= set(ran)
    assert losses == [pytest.approx(row, rel=1e-3) for row in expected_losses]

    with zipfile.ZipFile(best) as archive:
        (pickled,) = (archive.read(entry) for entry in archive.namelist() if entry.endswith("data.pkl"))
    assert b"ultralytics.nn.tasks" in pickled
    assert b"tritonops" not in pickled.replace(bytes(tmp_path), b"")

    expected_metrics, expected = use(name, best, tmp_path / "images", **options)
    with patched() as ran, tritonops.backend("reference"):  # or a CPU leaves the masks to Ultralytics
        metrics, detections = use(name, best, tmp_path / "images", **options)
    of_masks = {"pack_masks", "unpack_masks", "mask_iou"} if "seg" in name else set()
    assert set(ran) == {"ms_deform_attn" if name == RT_DETR else "yolo_detections", *of_masks}
    assert expected_metrics[f"metrics/mAP50({'M' if 'seg' in name else 'B'})"] > 0
    assert metrics == pytest.approx(expected_metrics)
    assert all(map(len, expected))
    torch.testing.assert_close(detections, expected)

    expected_graph = onnx.load_from_string(exported(name, best)).graph
    with patched():
        assert onnx.load_from_string(exported(name, best)).graph == expected_graph


@pytest.mark.slow
def test_the_patch_reaches_the_workers_of_multi_gpu_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", pickle)  # which Ultralytics installs on demand
    monkeypatch.setattr(ultralytics.utils.checks, "check_requirements", lambda *_: True)
    trainer = Trainer()
    trainer.args, trainer.model, trainer.callbacks = types.SimpleNamespace(), None, {}

    def worker():
        # The script must find tritonops as it finds the trainer: by its parent's `sys.path`.
        result = run_python(ultralytics.utils.dist.generate_ddp_file(trainer), cwd=Path.cwd(), PYTHONPATH="")
        assert result.returncode == 0, result.stderr
        return result.stdout.split()[-1]

    with patched():
        assert worker() == "ours"
    assert worker() == "theirs"
