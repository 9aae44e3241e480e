"""The GPU report and the benchmarks' harness, run for real on the CPU with narrow selections."""

import shlex

import pytest
import torch

from bench import gpu_report, results
from bench.stage import run_stage
from tests.fresh_process import environment, run_python

BRIEFLY = "--seconds=0.01"

MIXED_TESTS = """
import os, pytest

def test_passes():
    assert "TRITON_INTERPRET" not in os.environ and "TRITONOPS_BACKEND" not in os.environ

def test_fails():
    raise ValueError("planted failure")

def test_skips():
    pytest.skip("planted skip")

def test_crashes():
    os._exit(1)
"""

FAULTY_BENCHMARKS = """
import torch

def test_wrong(race):
    race(torch.sin, torch.cos, torch.ones(3))

def test_wrong_gradient(race):
    race(lambda x: 2 * x - x.detach(), torch.clone, torch.ones(3), wrt=(0,))

def test_slow(race):
    race(lambda x: [x.sin() for _ in range(20)][0], torch.sin, torch.ones(100_000), cpu_bound=2)

def test_fast(race):
    race(torch.sin, lambda x: [x.sin() for _ in range(20)][0], torch.ones(100_000), cpu_bound=2)
"""

HANGING_TESTS = """
import time

def test_quick():
    pass

def test_hangs():
    time.sleep(120)
"""


def report_on_cpu(folder, tests, benchmarks):
    selection = [f"--tests={tests}", f"--benchmarks={benchmarks} {BRIEFLY}"]
    exit_code = gpu_report.main(["--cpu", "--workers=1", f"--output-dir={folder / 'results'}", *selection])
    (path,) = (folder / "results").iterdir()
    return exit_code, results.load(path)


def scratch_file(path, source):
    path.write_text(source)
    return shlex.quote(str(path))


def test_refuses_without_a_gpu(tmp_path):
    if torch.xpu.is_available():
        pytest.skip("only CUDA and ROCm devices can be hidden")
    result = run_python("-m", "bench.gpu_report", f"--output-dir={tmp_path}", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2
    assert "No GPU" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_passing_run(tmp_path):
    tests = scratch_file(tmp_path / "test_mixed.py", MIXED_TESTS) + " -k passes"
    exit_code, report = report_on_cpu(tmp_path, tests, "bench/test_nms.py -k test_nms[4819]")
    assert (exit_code, report["passed"], report["format_version"]) == (0, True, 1), report["stages"]
    assert report["device"]["name"]
    assert report["versions"]["torch"] == torch.__version__
    assert [stage["counts"]["passed"] for stage in report["stages"].values()] == [1, 1]
    (row,) = report["benchmarks"]
    assert (row["op"], row["model"], row["size"]) == ("nms", "Faster R-CNN R50-FPN", "4,819 proposals")
    assert results.fastest_peer(row)[0] == "torchvision"
    assert (row["launches"], row["ours"]["peak_bytes"], row["ours"]["syncs"]) == (None, None, None)


@pytest.mark.slow
def test_failures_are_written_with_their_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_BACKEND", "reference")
    tests = scratch_file(tmp_path / "test_mixed.py", MIXED_TESTS)
    benchmarks = scratch_file(tmp_path / "test_faulty.py", FAULTY_BENCHMARKS) + " -p bench.conftest"
    exit_code, report = report_on_cpu(tmp_path, tests, benchmarks)
    assert (exit_code, report["passed"]) == (1, False)
    assert report["stages"]["tests"]["counts"] == {"passed": 1, "failed": 2, "skipped": 1, "unfinished": 0}
    assert report["stages"]["tests"]["skip_reasons"] == {"Skipped: planted skip": 1}
    failures = [failure for stage in report["stages"].values() for failure in stage["failures"]]
    messages = {failure["test"].split("::")[1]: failure["message"] for failure in failures}
    assert "planted failure" in messages["test_fails"]
    assert "crashed" in messages["test_crashes"]
    assert "differs in" in messages["test_wrong"]
    assert "differs in" in messages["test_wrong_gradient"]
    assert "the bound is 2x" in messages["test_slow"]
    assert [row["op"] for row in report["benchmarks"] if results.fastest_peer(row)] == ["fast"]
    assert str(tmp_path) not in str(report)


def test_a_stage_that_times_out_keeps_what_it_had(tmp_path):
    (tmp_path / "test_broken.py").write_text("raise ImportError('planted import error')")
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    stage, _ = run_stage([], [str(tmp_path)], 8, environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"))
    assert stage["status"] == "timed out"
    assert stage["seconds"] < 60
    assert stage["counts"] == {"passed": 1, "failed": 1, "skipped": 0, "unfinished": 1}
    assert stage["unfinished"][0].endswith("test_hangs")
    assert "planted import error" in stage["failures"][0]["message"]
