"""The example that goes from logits to COCO results."""

import json

import pytest

from tests.support.coco import coco
from tests.support.fresh_process import run_python


@pytest.mark.slow
def test_its_results_are_cocos_and_find_the_shapes(tmp_path):
    options = "--steps", 80, "--images", 20, "--results", tmp_path / "results.json"
    done = run_python("-m", "examples.coco_masks", *options, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.rpartition("mask mAP")[2]) > 0.15
    results = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))
    assert {result["image_id"] for result in results} == set(range(20))
    assert coco.area(results[0]["segmentation"]) > 0
