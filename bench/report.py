"""Runs stages of pytest and writes one result file, for `make bench` and `make gpu-report` alike."""

import math
import os
import signal
import subprocess
from pathlib import Path

import torch

from bench import tables
from bench.stage import ROOT, Properties, run_stage
from tritonops.diagnostics.benchmark import results
from tritonops.diagnostics.worker import REROUTING_VARIABLES


class Report:
    """The file is written at the start and as each stage goes on, so it is there even if the run is killed."""

    def __init__(self, device: torch.device, folder: Path, stage_count: int) -> None:
        self.stage_count, self.environment = stage_count, _environment(device)
        self.result = results.begun(device, _commit())
        self.path = folder / tables.file_name(self.result)
        folder.mkdir(parents=True, exist_ok=True)
        results.save(self.result, self.path)

    def run(
        self, name: str, options: list[str], selection: list[str], seconds: float = math.inf, may_be_empty: bool = False
    ) -> str:
        """Runs pytest, and returns the stage's status. A workload's latest row replaces its earlier ones."""
        stages, earlier = self.result["stages"], self.result["benchmarks"]

        def save(stage: results.Stage, properties: Properties) -> None:
            stages[name] = stage
            rows = [*earlier, *(value for key, value in properties if key == "row")]
            self.result["benchmarks"] = list({_workload(row): row for row in rows}.values())
            self.result["wrapper"] = dict(properties).get("wrapper", self.result["wrapper"])
            self.result["passed"] = [done["status"] for done in stages.values()] == ["passed"] * self.stage_count
            results.save(self.result, self.path)

        run_stage(options, selection, seconds, self.environment, save, may_be_empty)
        return stages[name]["status"]

    def finish(self) -> int:
        """Prints the result, and returns the exit code."""
        print(f"\n{tables.section(self.result, sweeps=True)}\n")
        for name, stage in self.result["stages"].items():
            counts = ", ".join(f"{count} {outcome}" for outcome, count in stage["counts"].items())
            print(f"{name}: {stage['status']} after {stage['seconds']} s ({counts})")
        print(f"result: {self.path}")
        return 0 if self.result["passed"] else 1


def end_on_sigterm_as_on_ctrl_c() -> None:
    """Then the running stage is stopped, and its results are kept."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _workload(row: results.Row) -> tuple[str | None, ...]:
    return row["op"], row["model"], row["size"], row["direction"]


def _environment(device: torch.device) -> dict[str, str]:
    """The caller's, less whatever would keep the kernels off the GPU or alter pytest; tritonops is this checkout's."""
    dropped = ("TRITON_INTERPRET", "PYTEST_", *REROUTING_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    paths = [str(ROOT), str(ROOT / "reference"), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would start up beside the timings
    if device.type == "cpu":
        # NumPy's BLAS ignores torch's thread count, and its spinning for busy cores would count as our processor time.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
    return environment


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):  # no git, or a copy without history
        return None
