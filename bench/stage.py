"""Runs pytest under a time limit and sums up what it did, however it ended."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.anonymous import anonymous
from bench.results import Stage

ROOT = Path(__file__).resolve().parents[1]


def run_stage(
    options: list[str], selection: list[str], seconds: float | None, environment: dict[str, str]
) -> tuple[Stage, list[tuple[str, Any]]]:
    """The stage's part of the result file, and the properties that its tests recorded."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "events.jsonl")
        record.touch()
        own = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "bench.recorder", f"--record={record}"]
        start = time.monotonic()
        status, exit_code = _run([sys.executable, "-m", "pytest", *own, *options, *selection], seconds, environment)
        events = [json.loads(line) for line in record.read_text().split("\n")[:-1]]  # a kill can cut the last one short
    tests = _by_outcome(events)
    stage: Stage = {
        "selection": [anonymous(argument) for argument in selection],
        "status": status,
        "exit_code": exit_code,
        "seconds": round(time.monotonic() - start, 1),
        "counts": {outcome: len(found) for outcome, found in tests.items()},
        "failures": [{"test": anonymous(event["test"]), "message": event["message"]} for event in tests["failed"]],
        "unfinished": [anonymous(event["test"]) for event in tests["unfinished"]],
        "skip_reasons": dict(collections.Counter(event["message"] for event in tests["skipped"])),
    }
    return stage, [(name, value) for event in events for name, value in event.get("properties", [])]


def _run(command: list[str], seconds: float | None, environment: dict[str, str]) -> tuple[str, int | None]:
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        exit_code = process.wait(seconds)
        return "failed" if exit_code else "passed", exit_code
    except subprocess.TimeoutExpired:
        return "timed out", None
    except KeyboardInterrupt:
        return "interrupted", None
    finally:
        # The whole group: a worker left behind would keep the GPU busy under the benchmarks.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _by_outcome(events: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    last: dict[str, dict[str, Any]] = {}
    for event in events:
        if last.get(event["test"], {}).get("outcome") != "failed":  # a test's first failure is the cause
            last[event["test"]] = event
    return {
        outcome: [event for event in last.values() if event["outcome"] == outcome]
        for outcome in ("passed", "failed", "skipped", "unfinished")
    }
