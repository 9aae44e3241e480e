"""Saved mismatches, and `python -m tritonops replay`."""

import json
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch

import tritonops
from tests.support.faults import nudged, spoiled_kernel
from tests.support.fresh_process import ROOT
from tests.support.table import entries
from tritonops.__main__ import main
from tritonops._cases.inputs import clustered_boxes
from tritonops._core.tensors import tensors_in
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics import machine
from tritonops.diagnostics.calls import Call
from tritonops.diagnostics.compare import runs
from tritonops.diagnostics.verify import mismatch_file
from tritonops.diagnostics.verify.shapes import check_shapes

FORMATS = ROOT / "tests/formats"
VERSION_1 = FORMATS / "mismatch-v1.npz"  # as the first release wrote it; never regenerate it


@pytest.fixture
def replay(capsys):
    def run(path):
        status = main(["replay", str(path)])
        return status, "".join(capsys.readouterr())

    return run


def round_trip(call, results, folder):
    mismatch = mismatch_file.Mismatch(call, results, results, "", machine.describe(torch.device("cpu")), False)
    return mismatch_file.load(mismatch_file.save(mismatch, folder))


def assert_identical(first, second):
    torch.testing.assert_close(tensors_in(first), tensors_in(second), rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_replay_shows_the_fault_until_it_is_fixed(kernel, tmp_path, replay):
    boxes = clustered_boxes(4).to(kernel.device)
    with spoiled_kernel("box_overlap", nudged((1, 1))):
        with pytest.raises(tritonops.MismatchError) as caught, tritonops.backend("triton"):  # noqa: SIM117
            with tritonops.verify(directory=tmp_path):
                tritonops.box_iou(boxes, boxes)
        status, text = replay(caught.value.path)
    assert status == 1
    assert text.count("first at [1, 1]: 1.25, expected 1.0") == 2  # as saved, and as found now
    with spoiled_kernel("box_overlap", lambda _: 1 / 0):
        status, text = replay(caught.value.path)
    assert (status, "the kernel FAILS: ZeroDivisionError" in text) == (1, True)
    status, text = replay(caught.value.path)
    assert status == 0
    assert "the kernel agrees" in text


@entries(lambda entry: entry.has_kernel)
def test_every_operators_call_survives_saving(entry, tmp_path):
    calls = runs.on_reference(entry.function, runs.Arguments.of(entry.function, (), entry.samples[0].make())).calls
    assert calls
    for call, results in calls:
        loaded = round_trip(call, results, tmp_path)
        assert_identical(loaded.reference, results)
        assert_identical(loaded.call.on_reference(), call.on_reference())


@pytest.mark.parametrize(
    "boxes",
    [
        torch.rand(4, 5).t(),
        torch.rand(11, 9)[1::2, 1::2],
        torch.rand(4).expand(5, 4),
        torch.rand(8).unfold(0, 4, 1),
        torch.rand(5, 4).bfloat16(),
        torch.ones(0, 4, dtype=torch.int16),
    ],
    ids=["transposed", "gaps", "expanded", "overlapping", "bfloat16", "empty"],
)
def test_type_and_layout_survive_saving(boxes, tmp_path):
    (loaded,) = round_trip(Call("degenerate_boxes", {"boxes": boxes}), [], tmp_path).call.args
    assert_identical(loaded, boxes)
    assert loaded.storage_offset() % 16 == boxes.storage_offset() % 16


def test_a_file_of_version_1_opens_whole(kernel, replay):
    saved = mismatch_file.load(VERSION_1)
    features, rois, *options = saved.call.args
    assert (saved.call.name, options, saved.deterministic) == ("roi_align", [2, 2, 0.5, 2, True], False)
    assert (features.dtype, features.stride(), rois.tolist()) == (torch.bfloat16, (32, 1, 8, 2), [[0, 1, 1, 5, 5]])
    assert saved.reference[0].flatten().tolist() == [2.5, 3.5, 6.5, 7.5, 18.5, 19.5, 22.5, 23.5]
    assert (saved.kernel[0] - saved.reference[0]).flatten().tolist() == [0, 0, 0, 0, 0, 0, 1, 0]
    status, text = replay(VERSION_1)
    assert status == 0
    assert "tritonops 0.1.0" in text
    assert "The reference here differs" not in text


def test_saved_calls_still_fit_their_operators():
    """A file names an operator and its arguments. To change those, first teach `mismatch_file.load` the old ones."""
    ours = [op for op in OPERATORS.values() if op.declaration.__module__.startswith("tritonops.")]
    listed = {version: json.loads((FORMATS / f"operators-v{version}.json").read_text()) for version in (1, 2, 3)}
    assert {op.name: list(op.parameters) for op in ours} == listed[mismatch_file.FORMAT_VERSION]
    for version, operators in listed.items():
        for name, parameters in operators.items():
            migrated = mismatch_file.migrated(name, dict.fromkeys(parameters), version)
            assert set(migrated) == set(OPERATORS[name].parameters)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("mismatches-v*/*.npz")), ids=lambda path: path.stem)
def test_the_arguments_of_earlier_versions_keep_their_meaning(path):
    saved = mismatch_file.load(path)
    assert saved.call.disagreement(saved.call.on_reference(), saved.reference) is None


def rewritten(path, arrays=(), **changes):
    with np.load(VERSION_1) as archive:
        contents = {**archive, "meta": json.dumps(json.loads(str(archive["meta"])) | changes), **dict(arrays)}
    np.savez(path, **{name: value for name, value in contents.items() if value is not None})


def with_cut_header(path):
    with zipfile.ZipFile(VERSION_1) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(b"5), }", b"5    ") if "rois" in name else data)


def test_a_call_whose_tensors_dont_fit_each_other_is_damaged(tmp_path, replay):
    call = Call.of(OPERATORS["nms"], [clustered_boxes(40), torch.ones(2), 0.5, None, None, None, False, False])
    mismatch = mismatch_file.Mismatch(call, [], [], "", machine.describe(torch.device("cpu")), False)
    status, text = replay(mismatch_file.save(mismatch, tmp_path))
    assert (status, "is damaged: ValueError: scores has shape [2]" in text) == (2, True)


@entries(lambda entry: entry.has_kernel)
def test_every_sample_fits_its_shapes_and_no_tensor_may_have_any(entry):
    for sample in (sample for sample in entry.samples if not sample.large):
        for call, _ in runs.on_reference(entry.function, runs.Arguments.of(entry.function, (), sample.make())).calls:
            check_shapes(call)
    last = next(name for name in reversed(call.arguments) if tensors_in(call.arguments[name]))
    with pytest.raises(ValueError, match=f"{last} has shape"):
        check_shapes(Call(call.name, call.arguments | {last: torch.ones([7] * 7)}))


def with_flipped_bit(path):
    data = bytearray(VERSION_1.read_bytes())
    data[data.index(np.float32([0, 1, 1, 5, 5]).tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.write_bytes(b""), "is not a tritonops mismatch file"),
        (lambda path: path.write_text("boxes"), "is not a tritonops mismatch file"),
        (lambda path: np.savez(path, boxes=np.ones(3)), "is not a tritonops mismatch file"),
        (lambda path: np.savez(path, meta={"pickled": 1}), "is not a tritonops mismatch file"),
        (lambda path: torch.save(torch.ones(3), path), "is not a tritonops mismatch file"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-100]), "is damaged"),
        (with_flipped_bit, "is damaged"),
        (lambda path: rewritten(path, {"arguments.rois": None}), "is damaged"),
        (lambda path: rewritten(path, {"arguments.rois": np.ones((1, 2), "f4")}), "is damaged"),
        (with_cut_header, "is damaged"),
        (lambda path: rewritten(path, arguments={}), "is damaged"),
        (lambda path: rewritten(path, machine=None), "is damaged"),
        (lambda path: rewritten(path, format_version=4), "has format version 4"),
        (lambda path: rewritten(path, operator="teleport"), "'teleport', which this release doesn't have"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, replay, write, message):
    write(tmp_path / "bad.npz")
    status, text = replay(tmp_path / "bad.npz")
    assert status == 2
    assert message in text
    assert "bad.npz" in text


def test_without_triton_it_cannot_tell(replay):
    with mock.patch("tritonops.diagnostics.verify.replay.find_runner", return_value=None):
        status, text = replay(VERSION_1)
    assert status == 2
    assert "Triton isn't installed" in text
