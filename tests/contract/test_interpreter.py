"""What we change in Triton's interpreter is decided by trying it, and a change that doesn't work is taken back."""

from unittest import mock

import pytest
import torch
from triton.runtime import interpreter as tritons

import tritonops
from tests.support.routes import RUNNER
from tritonops.diagnostics.benchmark import timing
from tritonops.diagnostics.compare.user_kernels import interpreted_on_the_cpu
from tritonops.diagnostics.interpreter import prepare_once_a_launch
from tritonops.kernels.common import interpreter, launch

pytestmark = [pytest.mark.every_triton, pytest.mark.skipif(RUNNER != "interpreter", reason="needs the interpreter")]


def test_it_is_mended_and_quickened():
    assert (interpreter.converts_bfloat16(), interpreter.masks_by_scalars()) == (True, True)
    assert interpreter.mend_interpreter() == frozenset()
    assert tritons._patch_lang.__name__ == "patch_once"


def test_a_sound_interpreter_is_left_alone():
    before = dict(vars(tritons.InterpreterBuilder))
    assert interpreter.mend_interpreter.__wrapped__() == frozenset()
    assert dict(vars(tritons.InterpreterBuilder)) == before


def test_bfloat16_is_refused_where_it_cannot_be_mended(kernel, monkeypatch):
    def to_zeros(builder, value, target):
        return tritons.TensorHandle(value.data.astype(tritons._get_np_dtype(target)) * 0, target.scalar)

    with mock.patch.object(tritons.InterpreterBuilder, "create_si_to_fp", to_zeros):
        before = dict(vars(tritons.InterpreterBuilder))
        monkeypatch.setattr(launch, "_WRONG_TYPES", interpreter.mend_interpreter.__wrapped__())
        assert dict(vars(tritons.InterpreterBuilder)) == before
    boxes = torch.tensor([[0.0, 0, 2, 2]])
    assert kernel(tritonops.box_iou, boxes, boxes).item() == 1
    with pytest.raises(RuntimeError, match=r"gives wrong results for torch\.bfloat16"):
        kernel(tritonops.box_iou, boxes.bfloat16(), boxes)


def test_quickening_is_taken_back_if_kernels_then_fail(monkeypatch):
    monkeypatch.setattr("tritonops.diagnostics._probe.nested_calls_work", lambda: False)
    before = tritons._patch_lang, tritons.GridExecutor.__call__
    assert not prepare_once_a_launch()
    assert (tritons._patch_lang, tritons.GridExecutor.__call__) == before
    monkeypatch.delattr(tritons, "_patch_lang")
    assert not prepare_once_a_launch()


def test_diagnostics_do_without_their_hooks(monkeypatch):
    monkeypatch.delattr(tritons, "InterpretedFunction")
    monkeypatch.delattr("triton.knobs.runtime")
    with interpreted_on_the_cpu() as names:
        assert timing.launches(lambda: names.append("called")) is None
    assert names == ["called"]
    monkeypatch.undo()
    monkeypatch.delattr(tritons, "InterpretedFunction")
    with pytest.raises(timing.InterpreterError):
        timing.cost(list, torch.device("cpu"))
