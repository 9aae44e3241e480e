"""The GPU report and the benchmarks' harness, run for real on the CPU with narrow selections."""

import json
import shlex
import time
import types

import pytest
import torch

from bench import gpu_report, report, stage
from tests.support.fresh_process import ROOT, environment, run_python
from tritonops._cases import TABLE
from tritonops.diagnostics.benchmark import results

BRIEFLY = "--seconds=0.01"

MIXED_TESTS = """
import os, pytest

@pytest.mark.first_pass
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
import pytest, torch, tritonops
from bench import test_workloads
from tritonops._workloads.workload import Race, Workload

def often(boxes):
    return [tritonops.box_area(boxes) for _ in range(20)][0]

def workload(size, ours, peer):
    return Workload("box_area", None, size, lambda: Race(ours, peer, [torch.rand(20_000, 4)]), cpu_bound=2)

WORKLOADS = [
    workload("wrong", tritonops.box_area, lambda boxes: boxes[:, 0]),
    workload("slow", often, tritonops.box_area),
    workload("fast", tritonops.box_area, often),
]

@pytest.mark.parametrize("contender", ["ours", "torchvision"])
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.size)
def test(trial, contender, repeat, extra_info, compile_budget, record_property):
    test_workloads.test(trial, contender, repeat, extra_info, compile_budget, record_property)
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


@pytest.mark.slow
def test_a_passing_run_without_pytest_benchmark(tmp_path):
    tests = scratch_file(tmp_path / "test_mixed.py", MIXED_TESTS) + " -k passes"
    exit_code, result = report_on_cpu(
        tmp_path, tests, "bench -p no:benchmark -k [nms-forward-Faster_R_CNN_R50_FPN-4819_proposals-"
    )
    assert (exit_code, result["passed"], result["format_version"]) == (0, True, 1), result["stages"]
    assert result["device"]["name"]
    assert result["versions"]["torch"] == torch.__version__
    assert list(result["stages"]) == ["first tests", "first benchmarks", "tests", "benchmarks"]
    assert [done["counts"]["passed"] for done in result["stages"].values()] == [1, 2, 1, 2]
    (row,) = result["benchmarks"]
    assert (row["op"], row["model"], row["size"]) == ("nms", "Faster R-CNN R50-FPN", "4,819 proposals")
    assert results.fastest_peer(row)[0] == "torchvision"
    assert (row["launches"], row["ours"]["peak_bytes"], row["ours"]["syncs"]) == (None, None, None)


def test_the_first_pass_is_on_disk_before_the_long_stages_start(tmp_path, monkeypatch):
    sample, seen = results.load(ROOT / "tests/formats/benchmarks-v1.json"), []

    def on_disk():
        return results.load(next(tmp_path.glob("*.json")))

    def run_stage(options, selection, seconds, variables, save, may_be_empty):
        first = "first_pass" in options
        seen.append((selection, first, len(on_disk()["benchmarks"])))
        rows = [("row", sample["benchmarks"][0])] * (selection == ["bench"])
        save(sample["stages"]["benchmarks"] | {"status": "failed" if first else "interrupted"}, rows)

    monkeypatch.setattr(report, "run_stage", run_stage)
    assert gpu_report.main(["--cpu", f"--output-dir={tmp_path}"]) == 1
    assert seen == [(["tests"], True, 0), (["bench"], True, 0), (["tests"], False, 1)]
    assert on_disk()["benchmarks"] == sample["benchmarks"][:1]


def first_pass_of(*arguments):
    items = []
    collector = types.SimpleNamespace(pytest_collection_finish=lambda session: items.extend(session.items))
    options = ["--collect-only", "--capture=no", "--assert=plain", "-p", "no:cacheprovider", *gpu_report.FIRST_PASS]
    assert pytest.main([*options, *map(str, arguments)], [collector]) == 0
    return items


def test_the_first_pass_checks_and_times_every_operator_that_has_a_kernel(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    entries = [entry for entry in TABLE if entry.has_kernel]
    checked = first_pass_of(ROOT / "tests/contract/test_values.py", "--noconftest")
    assert {item.callspec.params["entry"].name for item in checked} == {entry.name for entry in entries}
    assert {item.originalname for item in checked} == {"test_kernel_equals_reference"}
    contenders = [item.callspec.params for item in first_pass_of(ROOT / "bench")]
    timed = [(one["workload"].op, bool(one["workload"].wrt)) for one in contenders if one["contender"] == "ours"]
    passes = [(entry.name, False) for entry in entries] + [(e.name, True) for e in entries if e.differentiable]
    assert sorted(timed) == sorted(passes)


@pytest.mark.slow
def test_failures_and_figures_are_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_BACKEND", "reference")
    tests = scratch_file(tmp_path / "test_mixed.py", MIXED_TESTS)
    benchmarks = scratch_file(tmp_path / "test_faulty.py", FAULTY_BENCHMARKS) + " -p bench.conftest"
    benchmarks += f" --benchmark-only --benchmark-json={tmp_path / 'saved.json'}"
    exit_code, result = report_on_cpu(tmp_path, tests, benchmarks)
    assert (exit_code, result["passed"]) == (1, False)
    assert result["stages"]["first benchmarks"]["status"] == "passed"  # none is named after a model
    assert result["stages"]["tests"]["counts"] == {"passed": 1, "failed": 2, "skipped": 1, "unfinished": 0}
    assert result["stages"]["tests"]["skip_reasons"] == {"Skipped: planted skip": 1}
    failures = [failure for done in result["stages"].values() for failure in done["failures"]]
    messages = {failure["test"].split("::")[1]: failure["message"] for failure in failures}
    assert "planted failure" in messages["test_fails"]
    assert "crashed" in messages["test_crashes"]
    assert "differs in" in messages["test[wrong-torchvision]"]
    assert "the bound is 2x" in messages["test[slow-torchvision]"]
    assert [row["size"] for row in result["benchmarks"] if results.fastest_peer(row)] == ["fast"]
    saved = json.loads((tmp_path / "saved.json").read_text())["benchmarks"]
    ours, peer = (one for one in saved if one["group"] == "box_area, fast")
    assert [one["params"]["contender"] for one in (ours, peer)] == ["ours", "torchvision"]
    assert ours["stats"]["rounds"] == result["benchmarks"][-1]["ours"]["rounds"]
    assert set(ours["extra_info"]) == {"host_seconds", "device_seconds", "peak_bytes", "launches", "syncs"}
    assert str(tmp_path) not in str(result)


def test_a_stage_saves_as_it_goes_and_keeps_that_when_it_times_out(tmp_path, monkeypatch):
    (tmp_path / "test_broken.py").write_text("raise ImportError('planted import error')")
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    saved, variables = [], environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")

    def clock():
        """Jumps past the limit once the hang has been saved."""
        return time.monotonic() + 60 * any("test_hangs" in str(so_far["unfinished"]) for so_far in saved)

    monkeypatch.setattr(stage, "time", types.SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(stage, "SAVE_SECONDS", 0.1)
    stage.run_stage([], [str(tmp_path)], 60, variables, lambda so_far, _: saved.append(so_far))
    running, last = saved[-2:]
    assert (running["status"], last["status"]) == ("running", "timed out")
    assert 60 <= last["seconds"] < 120
    assert running["counts"] == last["counts"] == {"passed": 1, "failed": 1, "skipped": 0, "unfinished": 1}
    assert last["unfinished"][0].endswith("test_hangs")
    assert "planted import error" in last["failures"][0]["message"]
