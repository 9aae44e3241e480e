"""Runs class-aware NMS on real detections with the Triton kernel and the NumPy reference, and compares the two."""

import argparse
import importlib.util
import platform
import sys
from pathlib import Path

import torch

import tritonops
from examples.demo.detections import load
from examples.demo.picture import before_and_after


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--iou-threshold", type=float, default=0.3, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("build/demo.jpg"), help="default: %(default)s")
    options = parser.parse_args()
    if not 0 <= options.iou_threshold <= 1:
        parser.error(f"--iou-threshold must be between 0 and 1, got {options.iou_threshold}")

    found = load()
    print(f"{len(found)} boxes of {len(found.classes)} classes from {found.model}\n", flush=True)
    result = tritonops.compare(tritonops.batched_nms, found.boxes, found.scores, found.labels, options.iou_threshold)
    keep = result.outputs["reference"]
    print(result)

    options.output.parent.mkdir(parents=True, exist_ok=True)
    before_and_after(found, keep).save(options.output, quality=90, subsampling=0)
    print(f"\nkept {len(keep)} at IoU {options.iou_threshold}: see {options.output}")
    kernel_expected = platform.system() == "Linux" or torch.cuda.is_available() or importlib.util.find_spec("triton")
    return 0 if result or not kernel_expected else 1


if __name__ == "__main__":
    sys.exit(main())
