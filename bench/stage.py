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

ROOT = Path(__file__).resolve().parents[1]


def run_stage(arguments: list[str], seconds: float, environment: dict[str, str]) -> dict[str, Any]:
    """The stage's part of the result file, with the benchmarks' raw `timings` beside it."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "events.jsonl")
        record.touch()
        options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "bench.recorder", f"--record={record}"]
        start = time.monotonic()
        status, exit_code = _run([sys.executable, "-m", "pytest", *options, *arguments], seconds, environment)
        complete_lines = record.read_text().split("\n")[:-1]  # a kill can cut the last one short
    summary = _summarise([json.loads(line) for line in complete_lines])
    return {"status": status, "exit_code": exit_code, "seconds": round(time.monotonic() - start, 1), **summary}


def _run(command: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, int | None]:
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


def _summarise(events: list[dict[str, Any]]) -> dict[str, Any]:
    last: dict[str, dict[str, Any]] = {}
    for event in events:
        if last.get(event["test"], {}).get("outcome") != "failed":  # a test's first failure is the cause
            last[event["test"]] = event
    tests = {
        outcome: [event for event in last.values() if event["outcome"] == outcome]
        for outcome in ("passed", "failed", "skipped", "unfinished")
    }
    return {
        "counts": {outcome: len(found) for outcome, found in tests.items()},
        "failures": [{"test": event["test"], "message": event["message"]} for event in tests["failed"]],
        "unfinished": [event["test"] for event in tests["unfinished"]],
        "skip_reasons": dict(collections.Counter(event["message"] for event in tests["skipped"])),
        "timings": [event["timing"] for event in events if event.get("timing")],
    }
