"""`python -m tritonops bench`: the workloads beside their peers, as a table or as a result file."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from tritonops._workloads import PASSES
from tritonops._workloads.workload import Workload
from tritonops.diagnostics import machine, names, rendering
from tritonops.diagnostics.benchmark import results, tables, timing
from tritonops.diagnostics.benchmark.results import Result, Row
from tritonops.diagnostics.benchmark.workloads import (
    COMPILED,
    OURS,
    CompileBudget,
    Trial,
    note_of,
    peers_of,
    reason_to_skip,
)


def add_to(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "bench",
        help="time the operators beside their peers, at the sizes of real models",
        description="Times the workloads that are named after models, forward and backward, and a whole training step "
        "for each patch. A missing peer is marked, and a step whose library is missing is skipped. MMDetection's step "
        "runs unpatched only on a compiled MMCV. Progress goes to stderr, and CUDA_VISIBLE_DEVICES chooses the GPU.",
        epilog="The exit status is 0 if all that ran agrees, 1 if a workload fails or a peer differs, and 2 for bad "
        "arguments or for TRITON_INTERPRET on a GPU.",
    )
    parser.add_argument(
        "operators", nargs="*", metavar="OPERATOR", help="such as nms, compat.mmcv.nms or patch_mmcv; default: all"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--all", action="store_true", help="add the stress cases and the size sweeps")
    parser.add_argument("--slow", action="store_true", help="on a CPU, add the workloads that are slow there")
    parser.add_argument(
        "--seconds",
        type=float,
        default=timing.SECONDS,
        help="how long each contender's timed rounds go on; default: %(default)s",
    )
    parser.add_argument(
        "--compile-seconds",
        type=float,
        default=0,
        help="also run peers that are chains of torch calls under torch.compile, with static shapes, until those "
        "peers have taken this long in all; default: 0",
    )
    return parser


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    operators = names.chosen(parser, options.operators, sorted({workload.op for workload in PASSES}))
    for name, value in ("--seconds", options.seconds), ("--compile-seconds", options.compile_seconds):
        if not 0 <= value < math.inf:
            parser.error(f"{name} must be finite and not negative, got {value}")
    device = machine.best_device()
    chosen = [one for one in PASSES if one.op in operators and (one.model or options.all)]
    print(_what_is_timed(device), file=sys.stderr, flush=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a peer may print
            result = _measured(chosen, device, options)
    except timing.InterpreterError as error:
        parser.error(str(error))
    print(json.dumps(result, indent=1) if options.json else _as_text(result, device))
    return 0 if result["passed"] else 1


def _what_is_timed(device: torch.device) -> str:
    if device.type != "cpu":
        return f"Ours are the Triton kernels, on {machine.device_name(device)}."
    reason = f"torch can't use the GPU ({lost})" if (lost := machine.unusable_gpu()) else "torch finds no GPU"
    return f"Ours is the NumPy reference on the CPU, because {reason}. These timings say nothing about the kernels."


def _measured(workloads: Sequence[Workload], device: torch.device, options: argparse.Namespace) -> Result:
    result, budget = results.begun(device), CompileBudget(options.compile_seconds)
    rows, skipped, failed = result["benchmarks"], result.setdefault("skipped", {}), result.setdefault("failed", {})
    for workload in (bar := tqdm(workloads, unit="workload", leave=False, mininterval=0)):
        bar.set_postfix_str(workload.title)
        try:
            if reason := reason_to_skip(workload, device, options.slow):
                skipped[workload.title] = reason
            else:
                rows.append(_row(Trial(workload, device, options.seconds), budget, options.compile_seconds > 0))
        except timing.InterpreterError:
            raise
        except Exception as error:  # the other workloads' figures are still of use
            failed[workload.title] = note_of(f"{type(error).__name__}: {error}")
    result["passed"] = not failed and all(row["passed"] for row in rows)
    return result


def _row(trial: Trial, budget: CompileBudget, compiles: bool) -> Row:
    trial.time_ours()
    for name in peers_of(trial.workload):
        if compiles or not name.endswith(COMPILED):
            trial.time_peer(name, budget)
    return trial.row()


def _as_text(result: Result, device: torch.device) -> str:
    groups, notes = [], []
    for row in result["benchmarks"]:
        op = row["op"] + " backward" * (row["direction"] == "backward")
        title, lines = ", ".join(filter(None, [op, row["model"], row["size"]])), [tables.Line(OURS, "", row["ours"])]
        for peer in row["peers"]:
            lines.append(tables.Line(peer["name"], peer["status"].replace("disagrees", "DIFFERS"), peer["cost"]))
            notes += [f"{title}: {peer['name']}: {peer['note']}"] * (peer["status"] in ("disagrees", "failed"))
        groups.append((title, lines))
    notes += [f"Skipped {title}: {reason}" for title, reason in result["skipped"].items()]
    notes += [f"FAILED {title}: {reason}" for title, reason in result["failed"].items()]
    table = rendering.as_text(tables.contenders(groups, device.type != "cpu", OURS)) if groups else ""
    return "\n\n".join(filter(None, [f"{machine.summary(result)}\n{_what_is_timed(device)}", table, "\n".join(notes)]))
