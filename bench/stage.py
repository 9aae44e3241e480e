"""Runs pytest under a time limit and sums up what it has done: while it runs, and however it ends."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tritonops.diagnostics.benchmark.anonymous import anonymous
from tritonops.diagnostics.benchmark.results import Stage

ROOT = Path(__file__).resolve().parents[1]
SAVE_SECONDS = 2
MESSAGE_CHARACTERS = 4000
NO_TESTS = 5  # the exit code of pytest when nothing is selected

Properties = list[tuple[str, Any]]


def run_stage(
    options: list[str],
    selection: list[str],
    seconds: float,
    environment: dict[str, str],
    save: Callable[[Stage, Properties], None],
    may_be_empty: bool = False,
) -> None:
    """Gives `save` the stage's part of the result file and its tests' properties, as they grow and at the end."""
    with tempfile.TemporaryDirectory() as folder:
        record, start = Path(folder, "events.jsonl"), time.monotonic()
        record.touch()

        def sum_up(status: str, exit_code: int | None = None) -> None:
            events = [json.loads(line) for line in record.read_text().split("\n")[:-1]]  # the last may be unfinished
            stage = _summary(events, selection, status, exit_code, time.monotonic() - start)
            save(stage, [(name, value) for event in events for name, value in event.get("properties", [])])

        own = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "bench.recorder", f"--record={record}"]
        command = [sys.executable, "-m", "pytest", *own, *options, *selection]
        try:
            exit_code = _run(command, start + seconds, environment, lambda: sum_up("running"))
        except TimeoutError:
            sum_up("timed out")
        except KeyboardInterrupt:
            sum_up("interrupted")
        else:
            sum_up("passed" if exit_code == 0 or (may_be_empty and exit_code == NO_TESTS) else "failed", exit_code)


def _run(command: list[str], deadline: float, environment: dict[str, str], meanwhile: Callable[[], None]) -> int:
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, SAVE_SECONDS))
            meanwhile()
        raise TimeoutError
    finally:
        # The whole group: a worker left behind would keep the GPU busy under the benchmarks.
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _summary(
    events: list[dict[str, Any]], selection: list[str], status: str, exit_code: int | None, seconds: float
) -> Stage:
    tests = _by_outcome(events)
    return {
        "selection": [anonymous(argument) for argument in selection],
        "status": status,
        "exit_code": exit_code,
        "seconds": round(seconds, 1),
        "counts": {outcome: len(found) for outcome, found in tests.items()},
        "failures": [{"test": anonymous(event["test"]), "message": _message(event)} for event in tests["failed"]],
        "unfinished": [anonymous(event["test"]) for event in tests["unfinished"]],
        "skip_reasons": dict(collections.Counter(_message(event) for event in tests["skipped"])),
    }


def _message(event: dict[str, Any]) -> str:
    return anonymous(event["message"])[-MESSAGE_CHARACTERS:]


def _by_outcome(events: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    last: dict[str, dict[str, Any]] = {}
    for event in events:
        if last.get(event["test"], {}).get("outcome") != "failed":  # a test's first failure is the cause
            last[event["test"]] = event
    return {
        outcome: [event for event in last.values() if event["outcome"] == outcome]
        for outcome in ("passed", "failed", "skipped", "unfinished")
    }
