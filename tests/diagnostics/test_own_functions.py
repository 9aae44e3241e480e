"""A user's own function under `compare(...).against` and `compare_cases`."""

import re

import numpy as np
import pytest
import torch

import tritonops
from tests.diagnostics.test_compare import no_kernel, no_peer, titles  # noqa: F401
from tests.support.fresh_process import run_python
from tritonops._cases.inputs import chain, clustered_boxes
from tritonops.compat import mmcv

pytestmark = pytest.mark.usefixtures("no_kernel")
BOXES = clustered_boxes(4), clustered_boxes(4) + 1


class WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return tritonops.box_iou(a, b)


class RefusingBackward(WithoutBackward):
    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError


def overwriting_what_backward_needs(a, b):
    root = tritonops.box_iou(a, b).sqrt()
    return root.copy_(root * root).copy_(tritonops.box_iou(a, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: tritonops.box_iou(a, b).detach(),
        lambda a, b: tritonops.box_iou(a, b).numpy(),
        lambda a, b: torch.abs(tritonops.box_iou(a, b), out=torch.empty(4, 4)),
        WithoutBackward.apply,
        RefusingBackward.apply,
        overwriting_what_backward_needs,
    ],
)
def test_a_forward_only_function_has_no_gradient_and_agrees(function):
    result = tritonops.compare(tritonops.box_iou, *BOXES).against(function, "mine")
    assert result.differences == {"mine": []}
    assert re.search(r"output .* identical\ngradient of boxes1 .* no gradient\n", repr(result))
    result.assert_agrees()
    with pytest.raises(AssertionError, match="mine has no gradient"):
        result.assert_agrees(require_gradients=True)


def test_half_a_gradient_differs_and_other_errors_pass_on():
    result = tritonops.compare(tritonops.box_iou, *BOXES)
    partial = result.against(lambda a, b: tritonops.box_iou(a, b.detach()), "mine")
    assert partial.differences == {"mine": ["gradient of boxes2 is missing"]}
    with pytest.raises(RuntimeError, match="shape"):
        result.against(lambda a, b: a.view(5))


def test_changing_an_argument_is_a_difference():
    def clearing(boxes, scores, iou_threshold):
        kept = tritonops.nms(boxes, scores, iou_threshold)
        scores.numpy()[0] = -1
        return kept

    boxes, scores = chain(3)
    boxes[2] = torch.nan
    result = tritonops.compare(tritonops.nms, boxes, scores=scores, iou_threshold=0.5).against(clearing)
    assert result.differences == {"clearing": ["changes its argument scores"]}


def test_modules_get_their_gradients_compared_unless_they_have_none():
    features, masks = torch.ones(1, 2, 3, 3), torch.ones(1, 1, 3, 3)
    assert list(tritonops.compare(mmcv.CARAFE(1, 1, 1), features, masks).gradients["reference"]) == [
        "features",
        "masks",
    ]
    assert tritonops.compare(mmcv.MaskedConv2d(2, 1, 1), features, masks[0]).gradients == {"reference": {}}


def test_assert_agrees_takes_every_added_column_or_a_name():
    result = tritonops.compare(tritonops.nms, *chain(3), 0.5)
    with pytest.raises(AssertionError, match="kernel did not run"):
        result.assert_agrees()
    result = result.against(lambda *_: torch.tensor([0, 1]), "wrong").against(tritonops.nms, "right")
    result.assert_agrees("right")
    with pytest.raises(AssertionError, match=r"(?s)wrong differs from the reference.*keeps box 1"):
        result.assert_agrees()
    with pytest.raises(ValueError, match="name must be one of kernel, wrong, right"):
        result.assert_agrees("reference")


def plain_iou(boxes1, boxes2):
    a, b = boxes1[:, None], boxes2[None]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(2)
    return (shared / (tritonops.box_area(boxes1)[:, None] + tritonops.box_area(boxes2) - shared)).detach()


def test_edge_cases_find_what_an_ordinary_call_hides():
    result = tritonops.compare_cases(tritonops.box_iou, plain_iou)
    assert not result
    assert result.differences["ordinary"] == []
    assert "nan, expected 0.0" in result.differences["degenerate"][0]
    assert result.differences["no_images"][0].startswith("raises RuntimeError")
    assert result.skipped["xywh"] == "plain_iou takes no fmt"
    assert re.search(r"plain_iou DIFFERS from the reference in \d of", repr(result))
    assert re.search(r"ordinary .*\] +agrees +no gradient", repr(result))
    assert "DIFFERS</b>" in result._repr_html_()
    with pytest.raises(AssertionError, match=r"degenerate .*\] +DIFFERS"):
        result.assert_agrees()


def test_a_plot_shows_nan_as_the_only_error_and_no_absent_gradients():
    result = tritonops.compare_cases(tritonops.box_iou, plain_iou).comparisons["degenerate"]
    figure = result.plot()
    assert titles(figure) == ["reference\noutput", "plain_iou DIFFERS\nabsolute error"]
    assert figure.axes[1].images[0].get_clim() == (0, 1)
    assert (figure.axes[0].get_legend(), figure.axes[1].get_legend().texts[0].get_text()) == (None, "not finite")


def test_a_right_function_passes_every_case():
    result = tritonops.compare_cases(tritonops.box_iou, lambda a, b, **options: tritonops.box_iou(a, b, **options))
    assert result
    assert len(result.comparisons["xywh"].gradients["<lambda>"]) == 2
    result.assert_agrees(require_gradients=True)
    with pytest.raises(ValueError, match="op must be a function of tritonops"):
        tritonops.compare_cases(plain_iou, plain_iou)


A_USERS_KERNEL = """
import torch, triton, triton.language as tl, tritonops
from triton.language import sum as total

SIDES, out = tl.constexpr(2), lambda: "a global that has a local's name, and can't be pickled"

@triton.jit
def side(boxes, rows, axis, mask):
    return tl.load(boxes + 4 * rows + SIDES + axis, mask) - tl.load(boxes + 4 * rows + axis, mask)

@triton.autotune([triton.Config({"BLOCK": 2}, num_warps=1), triton.Config({"BLOCK": 8})], key=["count"])
@triton.jit
def area_kernel(boxes, out, alias, count, SIDE: tl.constexpr, BLOCK: tl.constexpr, stray: tl.constexpr = 0):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = rows < count
    tl.store(alias + rows, SIDE(boxes, rows, 0, mask), mask)
    width = total(tl.load(out + stray + rows, mask)[:, None], 1)
    tl.store(out + rows, width * side(boxes, rows, 1, mask), mask)

def area(boxes, stray=0):
    out = boxes.new_zeros(len(boxes) + 1)[1:]
    grid = lambda meta: (triton.cdiv(len(boxes), meta["BLOCK"]),)
    area_kernel[grid](boxes, out, out[:], len(boxes), side, stray=stray)
    return out

boxes = torch.tensor([[0.0, 0, 2, 3], [1, 1, 5, 5], [0, 0, 1, 7]])
result = tritonops.benchmark(lambda boxes: tritonops.box_iou(boxes, boxes)[0] * 0 + tritonops.box_area(boxes), boxes)
result = result.against(area).against(lambda boxes: area(boxes) + 1, "wrong")
assert (result.costs["area"], result.differences["area"], bool(result.differences["wrong"])) == ({}, [], True)
print(result)

print(tritonops.benchmark(tritonops.box_area, boxes.bfloat16()).against(area))
timed = tritonops.benchmark(area, boxes).against(tritonops.box_area)
assert timed and not timed.costs["reference"] and timed.costs["box_area"]
"""


def test_a_users_kernel_runs_in_the_interpreter_and_is_not_timed(tmp_path):
    """In a process whose Triton compiles, as a notebook's does."""
    pytest.importorskip("triton")
    (tmp_path / "script.py").write_text(A_USERS_KERNEL)
    done = run_python(tmp_path / "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "area: it ran in Triton's interpreter, which is never timed" in done.stdout
    assert "area: Triton's interpreter can't compute in bfloat16" in done.stdout


STRAYS = """
import torch, triton, triton.language as tl, tritonops

@triton.jit
def put(where, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_add(where, 1.0)
    else:
        tl.store(where, 1.0)

@triton.jit
def copy_kernel(source, target, read, write, ATOMIC: tl.constexpr):
    lane = 2 * tl.program_id(0) + tl.arange(0, 2)
    tl.load(source + read + lane)
    tl.store(target + 2**40 + lane, 0.0, lane < 0)
    put(target + write + lane, ATOMIC)

def ones(x, read, write, atomic):
    out = torch.zeros(5)[1:]
    copy_kernel[(2,)](x, out, read, write=write, ATOMIC=atomic)
    return out

@triton.jit
def described_kernel(source, target):
    block = tl.make_tensor_descriptor(source, [4], [1], [8]).load([0])
    tl.make_tensor_descriptor(target, [4], [1], [8]).store([0], block + 1)

def described(x):
    described_kernel[(1,)](x, out := torch.empty(4))
    return out

tritonops.compare(torch.ones_like, torch.zeros(4)).against(described).assert_agrees()
try:
    tritonops.compare(torch.ones_like, torch.zeros(0)).against(lambda x: ones(x, 1, 0, False))
except IndexError as error:
    print(error)

for flaws in (0, 0, False), (0, 1, False), (0, -3, True), (1, 0, False), (0, 2**45, False):
    try:
        print(bool(tritonops.compare(torch.ones_like, torch.zeros(4)).against(lambda x: ones(x, *flaws))))
    except IndexError as error:
        print(error)
"""


@pytest.mark.parametrize("interpret", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_a_stray_access_is_named_by_line_argument_and_offset(tmp_path, interpret):
    pytest.importorskip("triton")
    (tmp_path / "script.py").write_text(f"import os; os.environ['TRITON_INTERPRET'] = '{interpret}'" + STRAYS)
    done = run_python(tmp_path / "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    empty, *near, far = done.stdout.splitlines()
    assert empty.startswith("copy_kernel loads from offset 1 of source, and 1 more, outside its shape [0]")
    assert near == [
        "True",
        "put stores to offset 4 of target, outside its shape [4]: "
        "program (1, 0, 0), line 9 of script.py, tl.store(where, 1.0)",
        "put updates offset -3 of target, and 1 more, outside its shape [4]: "
        "program (0, 0, 0), line 7 of script.py, tl.atomic_add(where, 1.0)",
        "copy_kernel loads from offset 4 of source, outside its shape [4]: "
        "program (1, 0, 0), line 14 of script.py, tl.load(source + read + lane)",
    ]
    assert far.startswith("put stores to offset 35,18")


def softplus(x, beta=1.0):
    return (beta * x).exp().log1p() / beta


def test_a_users_own_reference_judges_values_and_gradients():
    result = tritonops.compare(softplus, torch.linspace(-2, 2, 5, requires_grad=True), beta=2.0)
    assert not result
    with pytest.raises(AssertionError, match=r"softplus is the reference: .* by against"):
        result.assert_agrees()
    right = result.against(torch.nn.functional.softplus, "torch")
    right.assert_agrees(require_gradients=True)
    assert right
    assert repr(right).startswith("softplus is the reference: torch agrees with it\n")
    wrong = right.against(lambda x, beta: softplus(x, beta).detach() + x - x.detach(), "steep")
    assert not wrong
    assert [text.split(" differs")[0] for text in wrong.differences["steep"]] == ["gradient of x"]
    assert "steep DIFFERS\nabsolute error" in titles(wrong.plot())


def test_a_users_own_reference_may_be_numpy_and_is_timed():
    def in_numpy(x):
        return np.logaddexp(0, x.numpy())

    result = tritonops.benchmark(in_numpy, torch.linspace(-2, 2, 5, requires_grad=True))
    assert not result
    result = result.against(softplus)
    assert result
    assert result.ratio("softplus") > 0
    assert repr(result).startswith("in_numpy: your reference on a CPU")
    assert result.sweep(lambda size: (torch.rand(size),), [3])
    assert not result.against(torch.relu)


def test_a_users_own_reference_cannot_pass_what_it_does_not_judge():
    x = torch.linspace(-2, 2, 5, requires_grad=True)
    for tool in tritonops.compare, tritonops.benchmark:
        with pytest.raises(ValueError, match="op must return its results, and <lambda> returned no tensor"):
            tool(lambda x, out: [out.copy_(x), None][1], x, torch.empty(5))
    result = tritonops.compare(lambda x: np.logaddexp(0, x.numpy()), x).against(softplus)
    result.assert_agrees()
    with pytest.raises(AssertionError, match="the reference has no gradient"):
        result.assert_agrees(require_gradients=True)


def test_cases_are_chosen_by_name_and_show_their_inputs():
    result = tritonops.compare_cases(tritonops.box_iou, plain_iou, only=["ordinary", "degenerate"], skip="degenerate")
    assert (result.differences, result.skipped) == ({"ordinary": []}, {})
    first, second = (list(tensor.shape) for tensor in result.inputs["ordinary"].values())
    assert f"ordinary   {first}, {second}   agrees" in repr(result)
    with pytest.raises(ValueError, match=r"only .*degenerate.*'degenerat'"):
        tritonops.compare_cases(tritonops.box_iou, plain_iou, only="degenerat")
