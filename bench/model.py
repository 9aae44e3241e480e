"""Runs every workload's compiled kernels in ptxsim, and writes the table of docs/model.md.

Arguments name operators, such as `nms`. Then the rows are only printed.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torchvision
import triton
from tqdm import tqdm

import tritonops
from bench.pages import rewrite
from bench.stage import ROOT
from bench.tables import workload_cells
from tools import ptxsim
from tools.ptxsim import host, peers, report
from tritonops._core.tensors import tensors_in
from tritonops._workloads import PASSES
from tritonops._workloads.workload import Function, Workload
from tritonops.diagnostics.benchmark.engine import one_round
from tritonops.diagnostics.benchmark.tables import figure
from tritonops.diagnostics.benchmark.workloads import arguments_of
from tritonops.diagnostics.compare.runs import Arguments
from tritonops.diagnostics.rendering import as_markdown

PAGE, SIMULATOR_PAGE = ROOT / "docs/model.md", ROOT / "tools/ptxsim/README.md"
PEER_HOST_US = 20  # torchvision's wrapper and dispatcher, timed on tiny CPU inputs
HEADER = ["Operator", "Workload", "Launches", "MB", "Floor", "Device", "Host", "Latency", "Spills", "torchvision"]
WORKLOADS = [one for one in PASSES if not (one.is_step or one.sweep)]


def row(workload: Workload) -> list[str]:
    race = workload.make()
    arguments = arguments_of(race, workload.wrt, torch.device("cpu"))
    with tritonops.backend("triton"):
        call = one_round(race.ours, arguments, workload.direction)
        _, timeline = host.timeline(call)
    launches = timeline.work.launches
    floor = sum(report.LAUNCH_US + launch.limits["dram"] for launch in launches)
    times = floor, timeline.work.model_us, timeline.host_us, timeline.latency_us
    megabytes = sum(launch.dram_sectors for launch in launches) * 32 / 1e6
    is_theirs = race.peer and workload.peer == "torchvision"
    peer = torchvision_us(race.peer, arguments, workload.direction) if is_theirs else None
    return [
        *workload_cells(workload.op, workload.direction, workload.model, workload.size),
        str(len(launches)),
        figure(max(round(megabytes, 2), 0.01)),
        *(f"{time:,.0f}" for time in times),
        str(max(launch.spilled for launch in launches)),
        f"{peer:,.0f}" if peer else "-",
    ]


def torchvision_us(peer: Any, arguments: Arguments, direction: str) -> float | None:
    """The latency of a peer that launches torchvision's CUDA kernels. ptxsim has only those for float32."""
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors_in(arguments.values)):
        return None
    with cuda_kernels_in_torchvision():
        for step in dict.fromkeys(["forward", direction]):
            call = one_round(peer, arguments, step)
            with ptxsim.profile() as work:
                call()
            if not work.launches:
                return None
    return PEER_HOST_US + max(work.model_us, host.LAUNCH_HOST_US * host.launches_of(work))


@contextlib.contextmanager
def cuda_kernels_in_torchvision() -> Iterator[None]:
    def pooling(function: Function, with_indices: bool) -> Function:
        def operator(input: Any, rois: Any, scale: float, rows: int, _columns: int, *sampling: Any) -> Any:
            pooled = function(input, rois, rows, scale, *sampling)
            return (pooled, None) if with_indices else pooled

        return operator

    operators: dict[str, Any] = {
        name: pooling(getattr(peers, name), True) for name in ("roi_pool", "ps_roi_align", "ps_roi_pool")
    }
    operators |= {"roi_align": pooling(peers.roi_align, False), "nms": peers.nms, "deform_conv2d": peers.deform_conv2d}
    boxes = torchvision.ops.boxes
    with (
        mock.patch.multiple(torch.ops.torchvision, **operators, box_iou_rotated=peers.box_iou_rotated),
        # At these sizes it loops over the classes only on a CPU.
        mock.patch.object(boxes, "_batched_nms_vanilla", boxes._batched_nms_coordinate_trick),
    ):
        yield


def known_error() -> str:
    return SIMULATOR_PAGE.read_text(encoding="utf-8").partition("\n## Known error\n")[2].partition("\n## ")[0].strip()


def main(operators: Sequence[str]) -> int:
    if unknown := set(operators) - {one.op for one in WORKLOADS}:
        print(f"No workload has the operator {min(unknown)!r}.", file=sys.stderr)
        return 2
    os.environ["PTXSIM_RACES"] = "0"
    torch.set_num_threads(1)
    ptxsim.install()
    chosen = [one for one in WORKLOADS if one.op in operators or not operators]
    rows = [HEADER, *map(row, tqdm(chosen, unit="workload", leave=False))]
    print(as_markdown(rows, aligned=True))
    if not operators:
        versions = f"torch {torch.__version__}, Triton {triton.__version__} and torchvision {torchvision.__version__}"
        parts = ["## Known error", known_error(), "## Every workload", f"Modelled with {versions}.", as_markdown(rows)]
        PAGE.write_text(rewrite(PAGE, "make model", parts), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
