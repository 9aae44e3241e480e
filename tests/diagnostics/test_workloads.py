"""The workload table, a run of it, and `python -m tritonops bench`."""

import json
import os
import re
import sys
import time
from functools import partial

import pytest
import torch

import tritonops
from bench import tables
from tritonops.__main__ import main
from tritonops._cases import TABLE
from tritonops._cases.inputs import clustered_boxes
from tritonops._workloads import PASSES, steps
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload
from tritonops.diagnostics import machine, names
from tritonops.diagnostics.benchmark import results
from tritonops.diagnostics.benchmark.workloads import CompileBudget, Trial

CPU = torch.device("cpu")


def area(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def workload(peer=area, ours=tritonops.box_area, op="box_area", size="3 boxes", **options):
    return Workload(op, "DETR", size, lambda: Race(ours, peer, (clustered_boxes(3),)), peer="torch", **options)


def test_every_kernel_has_a_workload_named_after_a_model():
    entries = [entry for entry in TABLE if entry.has_kernel]
    wanted = {(e.name, "forward") for e in entries} | {(e.name, "backward") for e in entries if e.differentiable}
    missing = wanted - {(one.op, one.direction) for one in PASSES if one.model}
    assert not missing, "see 'Adding a family' in docs/development/benchmarks.md"


def test_workloads_have_titles_of_their_own_and_name_what_exists():
    assert len({one.title for one in PASSES}) == len(PASSES)
    patches = {name for name in tritonops.__all__ if name.startswith("patch_")}
    assert {one.op for one in PASSES} <= {entry.name for entry in TABLE} | patches


def test_a_workload_must_call_the_operator_it_names():
    Trial(workload(ours=lambda boxes: tritonops.box_area(boxes)), CPU)
    with pytest.raises(AssertionError, match="never called box_iou"):
        Trial(workload(op="box_iou"), CPU)


def too_large(_):
    raise torch.OutOfMemoryError("planted")


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, boxes):
        return area(boxes)


@pytest.mark.parametrize(
    ("peer", "wrt", "status"),
    [
        (area, (0,), "agrees"),
        (Library("no_such_peer").ops.area, (), "not installed"),
        (too_large, (), "failed"),
        (ForwardOnly.apply, (0,), "failed"),
        (torch.sin, (), "disagrees"),
        (lambda boxes: 2 * area(boxes) - area(boxes).detach(), (0,), "disagrees"),
    ],
)
def test_only_a_peer_that_agrees_is_timed_and_only_one_that_disagrees_is_fatal(peer, wrt, status):
    trial = Trial(workload(peer, wrt=wrt), CPU, 0)
    found = trial.time_peer("torch", CompileBudget(0))
    assert (found["status"], bool(found["cost"]), trial.passed) == (status, status == "agrees", status != "disagrees")


@pytest.mark.parametrize(
    ("result", "status"), [(area, "agrees"), (torch.cos, "disagrees"), (lambda _: 1 / 0, "failed")]
)
def test_a_compiled_peer_is_never_fatal_and_spends_the_budget(monkeypatch, result, status):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: time.sleep(0.02) or result)
    trial, budget = Trial(workload(wrt=(0,)), CPU, 0), CompileBudget(0.01)
    assert [trial.time_peer("torch, compiled", budget)["status"] for _ in range(2)] == [status, "skipped"]
    assert trial.passed


@pytest.mark.parametrize("wrt", [(), (0,)])
def test_a_peer_is_compiled_once(monkeypatch, wrt):
    """A second compilation would spend the budget, and in the first round would leave time for only one more."""
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    assert Trial(workload(wrt=wrt), CPU, 0).time_peer("torch, compiled", CompileBudget(60))["status"] == "agrees"
    assert len(graphs) == 1


def test_a_step_is_patched_only_on_our_side_and_leaves_the_weights():
    from torchvision import ops

    seen = []

    def loss(model, boxes):
        seen.append(ops.box_iou is not unpatched)
        return model(ops.box_iou(boxes, boxes)).sum()

    unpatched = ops.box_iou
    make = partial(steps.step, tritonops.patch_torchvision, partial(torch.nn.Linear, 3, 1), loss, clustered_boxes(3))
    trial = Trial(Workload("patch_torchvision", "a layer", "", make), CPU, 0)
    trial.time_ours()
    ours = len(seen)
    assert trial.time_peer("unpatched", CompileBudget(0))["status"] == "agrees"
    assert (set(seen[:ours]), set(seen[ours:])) == ({True}, {False})
    assert torch.equal(trial.engine.arguments.values["0"].weight, make().args[0].weight)


def test_ultralytics_is_imported_offline_and_away_from_the_users_settings(tmp_path, monkeypatch):
    (tmp_path / "ultralytics_stand_in.py").write_text("import os; seen = dict(os.environ)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", "the user's")
    monkeypatch.delenv("YOLO_OFFLINE", raising=False)
    seen = Library("ultralytics_stand_in").seen
    del sys.modules["ultralytics_stand_in"]
    assert (seen["YOLO_OFFLINE"], os.listdir(seen["YOLO_CONFIG_DIR"])) == ("true", [])
    assert (os.environ["YOLO_CONFIG_DIR"], "YOLO_OFFLINE" in os.environ) == ("the user's", False)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(workloads, *arguments):
        monkeypatch.setattr("tritonops.diagnostics.benchmark.command.PASSES", workloads)
        monkeypatch.setattr(machine, "best_device", lambda: CPU)
        return main(["bench", "--seconds=0", *arguments]), capsys.readouterr().out

    return run


def test_the_command_reports_what_is_slow_wrong_broken_or_absent(command):
    status, text = command(
        [
            workload(lambda boxes: time.sleep(0.1) or area(boxes), size="slow"),
            workload(lambda boxes: area(boxes) + 9, size="wrong"),
            workload(ours=too_large, size="broken"),
            workload(size="absent", needs="no_such_library"),
            workload(size="large", slow=True),
        ]
    )
    assert status == 1
    assert re.search(r"torch +agrees .* slower\n.*\n +torch +DIFFERS +-\n", text)
    assert "Ours is the NumPy reference" in text
    assert "wrong: torch: tensor 0 differs in 3 of 3 elements" in text
    assert "FAILED box_area, DETR, broken: OutOfMemoryError: planted" in text
    assert "Skipped box_area, DETR, absent: no_such_library isn't installed" in text
    assert "Skipped box_area, DETR, large: takes too long on a CPU" in text


def test_the_commands_json_is_a_result_file(command, tmp_path):
    talkative = workload(lambda boxes: print("noise") or area(boxes))
    status, text = command([talkative, workload(op="box_iou")], "box_area", "--json")
    (tmp_path / "result.json").write_text(text)
    assert (status, [row["op"] for row in json.loads(text)["benchmarks"]]) == (0, ["box_area"])
    assert "`box_area`" in tables.section(results.load(tmp_path / "result.json"))


def test_a_name_needs_its_prefix_only_if_we_have_it_twice():
    known = ["carafe", "compat.mmcv.bbox_overlaps", "nms", "compat.mmcv.nms"]
    given = ["compat.mmcv.carafe", "carafe", "bbox_overlaps", "nms", "compat.mmcv.nms"]
    assert names.chosen(None, given, known) == known


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("mns", "OPERATOR must be one of"),
        ("roi_aling", "Did you mean roi_align or"),
        ("--seconds=nan", "--seconds must be finite"),
    ],
)
def test_the_command_names_a_bad_argument(capsys, argument, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", argument])
    assert message in capsys.readouterr().err
