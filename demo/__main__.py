"""Runs class-aware NMS on real detections with the Triton kernel and the NumPy reference, and compares the two."""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Literal

from torch import Tensor

import tritonops
from demo.detections import Detections, load
from demo.picture import before_and_after
from demo.runner import choose_runner


def suppress(found: Detections, iou_threshold: float, backend: Literal["triton", "reference"], device: str) -> Tensor:
    boxes, scores, labels = (tensor.to(device) for tensor in (found.boxes, found.scores, found.labels))
    with tritonops.backend(backend):
        return tritonops.batched_nms(boxes, scores, labels, iou_threshold).cpu()


def first_difference(kernel: Tensor, reference: Tensor) -> str | None:
    for place, (got, wanted) in enumerate(itertools.zip_longest(kernel.tolist(), reference.tolist())):
        if got != wanted:
            return f"at place {place} the kernel has box {got} and the reference box {wanted}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("--iou-threshold", type=float, default=0.3, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("build/demo.jpg"), help="default: %(default)s")
    options = parser.parse_args()
    if not 0 <= options.iou_threshold <= 1:
        parser.error(f"--iou-threshold must be between 0 and 1, got {options.iou_threshold}")

    runner, found = choose_runner(), load()
    print(f"input:      {len(found)} boxes of {len(found.classes)} classes from {found.model}")
    keep = suppress(found, options.iou_threshold, "reference", "cpu")
    print(f"reference:  kept {len(keep)} at IoU {options.iou_threshold} (NumPy)", flush=True)
    difference = None
    if runner is None:
        print("kernel:     not run, so nothing was compared: Triton isn't installed (it exists for Linux only)")
    else:
        kernel_keep = suppress(found, options.iou_threshold, "triton", runner.device)
        print(f"kernel:     kept {len(kernel_keep)} at IoU {options.iou_threshold} ({runner.description})")
        difference = first_difference(kernel_keep, keep)
        print(f"DISAGREE:   {difference}" if difference else "agree:      the same boxes in the same order")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    before_and_after(found, keep).save(options.output, quality=90, subsampling=0)
    print(f"picture:    {options.output}")
    return 1 if difference else 0


if __name__ == "__main__":
    sys.exit(main())
