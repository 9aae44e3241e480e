"""`python -m tritonops check`, and the worker processes that it runs in."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import signal
import sys
import time
from unittest import mock

import pytest
import torch

import tritonops
from bench import report as bench_report
from tests.support import routes
from tests.support.faults import spoiled_kernel
from tests.support.fresh_process import run_python
from tritonops.__main__ import main
from tritonops._core import torch_private
from tritonops._core.tensors import moved
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics import machine
from tritonops.diagnostics.check import report as check
from tritonops.diagnostics.runner import Runner
from tritonops.diagnostics.worker import Worker, WorkerError
from tritonops.kernels.common import launch


@pytest.fixture
def run_check(kernel, capsys):
    """Runs the check in this process, where a test can break things."""
    with mock.patch.object(Worker, "call", lambda self, function, *args, timeout: function(*args)):
        threads = torch.get_num_threads()
        yield lambda *arguments: (main(["check", "--jobs=1", *arguments]), capsys.readouterr().out)
        torch.set_num_threads(threads)


@pytest.mark.slow
def test_json_report_from_a_shell():
    done = run_python("-m", "tritonops", "check", "degenerate_boxes", "--json", "--jobs=1")
    assert done.returncode == 0, done.stdout + done.stderr
    report, gpu = json.loads(done.stdout), routes.RUNNER == "gpu"
    assert (report["format_version"], report["passed"], report["versions"]["torch"]) == (1, True, torch.__version__)
    assert report["runner"] == ("gpu" if gpu else "interpreter")
    assert ("because torch finds no GPU" in done.stderr) != gpu
    assert {"torch compare", "torch any", "torch sort", "torch cumsum"} < {row["name"] for row in report["primitives"]}
    (row,) = report["operators"]
    assert row["cases"] == len(check.ENTRIES["degenerate_boxes"].samples) + 2
    assert row["launches"] > 0
    assert re.search(r"7/7 .* degenerate_boxes: ok", done.stderr)


def test_a_wrong_kernel_is_named_and_the_rest_still_run(run_check):
    with spoiled_kernel("degenerate_boxes", torch.logical_not):
        status, text = run_check("degenerate_boxes", "masks_to_boxes")
    results = dict(line.split()[:2] for line in text.splitlines() if line.startswith(("degenerate_boxes  ", "masks_")))
    assert (status, results) == (1, {"degenerate_boxes": "FAILED", "masks_to_boxes": "ok"})
    assert "output 0 differs in" in text
    assert "FAILED: 1 of 2 operators, though torch's primitives work: degenerate_boxes." in text
    assert f"torch {torch.__version__}" in text


def test_an_answer_without_a_launch_fails(run_check):
    operator = OPERATORS["degenerate_boxes"]
    with mock.patch.object(operator, "on_kernel", operator.on_reference):
        status, text = run_check("degenerate_boxes")
    assert status == 1
    assert "no kernel ran" in text


@pytest.mark.parametrize(
    ("method", "broken", "name"),
    [
        ("__gt__", torch.ge, "torch compare"),
        ("any", lambda tensor: tensor.flatten()[0], "torch any"),
        ("sort", lambda tensor, **options: torch.sort(tensor, stable=True), "torch sort"),
        ("cumsum", lambda tensor, dim: torch.cumsum(tensor, dim) - tensor, "torch cumsum"),
    ],
)
def test_a_broken_primitive_is_told_apart_from_a_kernel(run_check, method, broken, name):
    with mock.patch.object(torch.Tensor, method, lambda *args, **kwargs: broken(*args, **kwargs)):
        status, text = run_check("nms", "--json")
    report = json.loads(text)
    assert (status, report["passed"], report["operators"]) == (1, False, [])
    assert name in [row["name"] for row in report["primitives"] if not row["passed"]]
    assert "Suspect the driver" in report["verdict"]


def test_a_slower_way_is_named(run_check, monkeypatch):
    assert "slower" not in run_check("degenerate_boxes")[1]
    monkeypatch.setattr(launch, "launch_path", lambda: "public")
    monkeypatch.setattr(torch_private, "missing", ["torch:_check"])
    status, text = run_check("degenerate_boxes")
    assert status == 0
    assert "This Triton closes the direct launch" in text
    assert "This torch lacks torch:_check" in text


def test_workers_and_the_gpu_report_keep_the_users_tuning(monkeypatch):
    tuned = '{"nms_columns": 128}'
    monkeypatch.setenv("TRITONOPS_TUNING", tuned)
    monkeypatch.setenv("TRITONOPS_BACKEND", "reference")
    with mock.patch("subprocess.Popen") as start:
        Worker(interprets=False)._start()
    for variables in start.call_args.kwargs["env"], bench_report._environment(torch.device("cuda")):
        assert (variables["TRITONOPS_TUNING"], variables.get("TRITONOPS_BACKEND")) == (tuned, None)
    assert machine.summary(machine.describe(torch.device("cpu"))).endswith(f"TRITONOPS_TUNING={tuned}")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tritonops {tritonops.__version__}\n"


def test_a_crash_costs_one_row(run_check):
    with mock.patch.object(check, "_operator_row", side_effect=WorkerError("its process died: Segmentation fault")):
        status, text = run_check("nms")
    assert status == 1
    assert "nms [any]: its process died: Segmentation fault" in text


def test_a_gpu_that_torch_cannot_use_is_no_pass(run_check, monkeypatch):
    monkeypatch.setattr(machine.Path, "glob", lambda folder, pattern: [folder / pattern])
    monkeypatch.setattr(machine, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    reason = machine.unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.unusable_gpu() is None
    monkeypatch.undo()
    with mock.patch.object(machine, "unusable_gpu", return_value=reason):
        status, text = run_check("degenerate_boxes")
    assert status == 2
    assert "NOT CHECKED: this machine has a GPU that torch can't use (The NVIDIA driver is too old)" in text


def test_a_package_that_fails_to_import_is_only_listed():
    with mock.patch("importlib.import_module", side_effect=RuntimeError("operator torchvision::nms does not exist")):
        described = machine.describe(torch.device("cpu"))
    assert described["versions"]["torchvision"] == "(fails to import: RuntimeError)"


def test_without_triton_nothing_passes(run_check):
    with mock.patch("tritonops.diagnostics.check.command.find_runner", return_value=None):
        status, text = run_check()
    assert status == 2
    assert "NOT CHECKED: Triton isn't installed" in text


@pytest.mark.parametrize(("arguments", "message"), [(["nsm"], "got 'nsm'"), (["--jobs=0"], "--jobs must be")])
def test_bad_argument_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_outlives_errors_crashes_and_hangs():
    worker = Worker(interprets=True)
    for function, args, timeout, message in [
        (int, ["x"], None, "ValueError: invalid literal"),
        (os._exit, [3], None, "exited with status 3"),
        (time.sleep, [600], 0.5, "took more than 0.5 s"),
    ]:
        with pytest.raises(WorkerError, match=message):
            worker.call(function, *args, timeout=timeout)
    assert worker.call(print, "this must not reach the pipe") is None
    assert worker.call(os.getenv, "TRITON_INTERPRET") == "1"
    pid = worker.call(os.getpid)
    if (child := os.fork()) == 0:
        os._exit(worker.call(os.getpid) == pid)
    assert os.waitpid(child, 0)[1] == 0, "a forked process used its parent's worker"
    worker.close()


def test_a_busy_worker_ends_with_its_parent():
    script = (
        "import os, signal, threading, time\n"
        "from tritonops.diagnostics.worker import Worker\n"
        "worker = Worker(False)\n"
        "print(worker.call(os.getpid), flush=True)\n"
        "threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()\n"
        "worker.call(time.sleep, 60)"
    )
    started = time.monotonic()
    done = run_python("-c", script)  # it returns when the worker, too, has closed the error stream
    assert (done.returncode, done.stdout.strip().isdigit()) == (-signal.SIGTERM, True)
    assert time.monotonic() - started < 55


def test_missing_build_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda _: tmp_path)
    failing = [{"name": "triton launch", "passed": False}]
    monkeypatch.setattr(check, "_workers", lambda *_, **__: contextlib.nullcontext(lambda *_: failing))
    verdict = check.check(Runner(torch.device("cpu"), interprets=False), [], 1, print)["verdict"]
    assert "install gcc" in verdict
    assert "Python.h is missing" in verdict
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", sys.executable)
    assert machine.missing_build_tools() == ""


def test_reduced_precision_in_matrix_products_is_not_blamed_on_a_kernel(run_check, kernel, monkeypatch, request):
    libraries, seen = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), set()
    multiply = OPERATORS["deform_conv2d"].on_kernel

    def noting(args):
        seen.update(library.fp32_precision for library in libraries)
        return multiply(args)

    monkeypatch.setattr(OPERATORS["deform_conv2d"], "on_kernel", noting)
    for library in libraries:
        request.addfinalizer(functools.partial(setattr, library, "fp32_precision", library.fp32_precision))
        library.fp32_precision = "tf32"
    entry = check.ENTRIES["deform_conv2d"]
    monkeypatch.setitem(check.ENTRIES, "deform_conv2d", dataclasses.replace(entry, samples=entry.samples[:1]))
    assert run_check("deform_conv2d")[0] == 0
    with tritonops.backend("triton"), tritonops.verify():
        tritonops.deform_conv2d(**moved(entry.samples[0].make(), kernel.device))
    assert (seen, [library.fp32_precision for library in libraries]) == ({"ieee"}, ["tf32"] * 2)


def test_a_checked_call_leaves_matrix_products_following_the_global_precision(kernel, request):
    libraries = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    for library in libraries:
        request.addfinalizer(functools.partial(setattr, library, "fp32_precision", library.fp32_precision))
        library.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"), tritonops.backend("triton"), tritonops.verify():
        tritonops.degenerate_boxes(torch.ones(1, 4, device=kernel.device))
        assert [library.fp32_precision for library in libraries] == ["tf32"] * 2
    assert "tf32" not in [library.fp32_precision for library in libraries]
