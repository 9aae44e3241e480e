"""The device check: runs the case table's kernels here and compares them with the reference."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

import torch

import tritonops
from tritonops._cases import TABLE
from tritonops._cases.entry import Entry
from tritonops._cases.evaluation import evaluate
from tritonops._core import torch_private, wrapper
from tritonops._core.tensors import moved
from tritonops.diagnostics import machine
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.check.primitives import PRIMITIVES, check_primitive
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.diagnostics.launches import recorded_launches
from tritonops.diagnostics.precision import on_kernel_at_full_precision
from tritonops.diagnostics.runner import NO_TRITON, Runner
from tritonops.diagnostics.worker import Worker, WorkerError

FORMAT, FORMAT_VERSION = "tritonops-check", 1
ENTRIES = {entry.name: entry for entry in TABLE if entry.has_kernel}
TIME_LIMIT = 300  # seconds for one row, compilation included


class Row(TypedDict):
    name: str
    passed: bool
    cases: int
    launches: int
    seconds: float
    launch: str | None  # "direct" or "public", for compiled kernels of ours
    failures: list[dict[str, str]]


def check(runner: Runner | None, names: Sequence[str], jobs: int, progress: Callable[[Row], None]) -> dict[str, Any]:
    """The report that `--json` prints. Every row runs in a worker, so a crash costs only that row."""
    started, device = time.monotonic(), runner.device if runner else machine.best_device()
    primitives = [name for name in PRIMITIVES if runner or name.startswith("torch")]
    with _workers(jobs, interprets=not runner or runner.interprets) as run:
        primitive_rows = run(_primitive_row, primitives, device, progress)
        sound = all(row["passed"] for row in primitive_rows)
        rows = run(_operator_row, names, device, progress) if runner and sound else []
    failed = [row["name"] for row in rows if not row["passed"]]
    lost_gpu = machine.unusable_gpu()
    if not sound:
        verdict = "FAILED: torch or Triton doesn't work here even without tritonops. Suspect the driver or the install."
        verdict += machine.missing_build_tools() if runner and not runner.interprets else ""
        verdict += " If the GPU is full or in exclusive mode, try --jobs 1." if device.type != "cpu" else ""
    elif not runner:
        verdict = f"NOT CHECKED: {NO_TRITON}, so no kernel can run. The reference needs none."
    elif failed:
        counts = f"{len(failed)} of {len(rows)} operators"
        verdict = f"FAILED: {counts}, though torch's primitives work: {', '.join(failed)}."
    elif lost_gpu:
        verdict = f"NOT CHECKED: this machine has a GPU that torch can't use ({lost_gpu}). The interpreter passes."
    else:
        cases = sum(row["cases"] for row in rows)
        verdict = f"Passed: {cases} cases of {len(rows)} operators agree with the reference."
        verdict += " They ran in Triton's interpreter, which says nothing about a GPU." if runner.interprets else ""
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **machine.describe(device),
        "runner": runner and ("interpreter" if runner.interprets else "gpu"),
        "notes": _notes(rows),
        "passed": bool(rows) and not failed and not lost_gpu,
        "verdict": verdict,
        "seconds": round(time.monotonic() - started, 1),
        "primitives": primitive_rows,
        "operators": rows,
    }


def _notes(rows: list[Row]) -> list[str]:
    """What makes calls slower here than they could be."""
    notes = []
    if any(row["launch"] == "public" for row in rows):
        notes.append("This Triton closes the direct launch, so kernels start through its public call, which is slower.")
    if missing := torch_private.missing:
        notes.append(f"This torch lacks {', '.join(missing)}, so calls take a slower way to the same results.")
    return notes


@contextlib.contextmanager
def _workers(jobs: int, interprets: bool) -> Iterator[Callable[..., list[Row]]]:
    workers, idle = [Worker(interprets) for _ in range(jobs)], queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def run(function: Callable[..., Row], names: Sequence[str], device: torch.device, progress: Any) -> list[Row]:
        def one(name: str) -> Row:
            worker, started = idle.get(), time.monotonic()
            try:
                row = worker.call(function, name, device, timeout=TIME_LIMIT)
            except WorkerError as error:
                row = _row(name, 0, 0, started, [{"case": "any", "message": str(error).splitlines()[0]}])
            if not row["passed"] and not interprets:
                worker.close()  # a GPU error would fail every later row of that process
            idle.put(worker)
            if not finished.is_set():  # after an interrupt, the row only says that we killed its worker
                progress(row)
            return row

        return list(threads.map(one, names))

    threads, finished = ThreadPoolExecutor(jobs), threading.Event()
    try:
        yield run
    finally:
        finished.set()
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def _row(name: str, cases: int, launches: int, started: float, failures: list[dict[str, str]]) -> Row:
    seconds = round(time.monotonic() - started, 1)
    return Row(
        name=name, passed=not failures, cases=cases, launches=launches, seconds=seconds, launch=None, failures=failures
    )


@contextlib.contextmanager
def _noting(failures: list[dict[str, str]], case: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        failures.append({"case": case, "message": message})


def _primitive_row(name: str, device: torch.device) -> Row:
    started, failures = time.monotonic(), list[dict[str, str]]()
    with _noting(failures, "any"):
        check_primitive(name, device)
    return _row(name, 1, 0, started, failures)


def _operator_row(name: str, device: torch.device) -> Row:
    torch.set_num_threads(1)
    entry, started, failures, launches = ENTRIES[name], time.monotonic(), list[dict[str, str]](), 0
    cases = [(*case, mode) for mode in entry.deterministic_modes for case in _cases(entry)]
    for case, arguments, must_launch, deterministic in cases:
        with _noting(failures, case + ", deterministic" * deterministic), deterministic_algorithms(deterministic):
            with tritonops.backend("reference"):
                expected = evaluate(entry, arguments)
            with tritonops.backend("triton"), wrapper.intercepted(_checked), recorded_launches() as seen:
                actual = evaluate(entry, moved(arguments, device))
            launches += len(seen)
            if must_launch and not seen:
                raise AssertionError("no kernel ran")
            assert_same(actual[0], expected[0], "output")
            assert_same(actual[1], expected[1], "gradient")
    from tritonops.kernels.common.launch import launch_path

    return {**_row(name, len(cases), launches, started, failures), "launch": launch_path()}


def _checked(operator: wrapper.Operator[..., Any], args: list[Any]) -> Any:
    """Each kernel call on its own, which allows a closer comparison than the whole function's results do."""
    call = Call.of(operator, args).copy()
    result = on_kernel_at_full_precision(operator, args)
    if fault := call.fault(result):
        raise AssertionError(fault)
    return result


def _cases(entry: Entry) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Every sample that can run here, and the first again in the half types, whose support differs most."""
    import triton

    for sample in entry.samples:
        if not (sample.large and triton.knobs.runtime.interpret):
            yield sample.name, sample.make(), sample.launches
    first = entry.samples[0]
    for dtype in (dtype for dtype in (torch.float16, torch.bfloat16) if dtype in entry.dtypes):
        yield f"{first.name}, {str(dtype).removeprefix('torch.')}", entry.cast(first.make(), dtype), first.launches
