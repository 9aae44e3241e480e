"""Under each of torch's transforms, every entry of the case table is right, or says that it can't be."""

import contextlib
import inspect
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim

import tritonops
from tests.contract.test_torch import OperatorCalls
from tests.support import torchscript
from tests.support.routes import reference
from tests.support.table import Calling, entries
from tritonops._core.tensors import map_tensors, moved, tensors_in
from tritonops._core.wrapper import OPERATORS
from tritonops.diagnostics.agreement import assert_same


def of_tensors(entry, names=None):
    """The first sample's tensors, or those of the arguments `names`, and the entry as a function of them."""
    arguments = entry.samples[0].make()
    chosen = {name: value for name, value in arguments.items() if names is None or name in names}

    def function(*tensors):
        supply = iter(tensors)
        return tuple(tensors_in(entry.function(**arguments | map_tensors(lambda _: next(supply), chosen))))

    return function, tuple(tensors_in(chosen))


@contextlib.contextmanager
def unless_refused(entry, reason):
    """Only a function with a kernel may refuse, and it must say what it can't do."""
    try:
        yield
    except NotImplementedError as error:
        if not (entry.has_kernel and "tritonops" in str(error) and reason in str(error)):
            raise


def by_dual_tensors(function, inputs, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(t).tangent for t in function(*map(forward_ad.make_dual, inputs, tangents)))


def by_func(function, inputs, tangents):
    return torch.func.jvp(function, inputs, tangents)[1]


def by_func_around_vmap(function, inputs, tangents):
    return by_func(lambda *xs: tuple(y[0] for y in torch.vmap(function)(*(x[None] for x in xs))), inputs, tangents)


def total_of(function):
    return lambda *inputs: (sum(t.square().sum() for t in function(*inputs) if t.is_floating_point()),)


@entries(lambda entry: entry.differentiable)
@pytest.mark.parametrize("jvp", [by_dual_tensors, by_func, by_func_around_vmap])
def test_forward_mode(entry, jvp):
    function, inputs = of_tensors(entry, entry.differentiable)
    total, tracked = total_of(function), [tensor.clone().requires_grad_() for tensor in inputs]
    expected = sum(grad.sum() for grad in torch.autograd.grad(total(*tracked), tracked))
    with unless_refused(entry, "forward-mode" if jvp is not by_func_around_vmap else ""):
        assert_same(jvp(total, inputs, tuple(map(torch.ones_like, inputs))), (expected,))


@entries(lambda entry: entry.differentiable)
def test_gradient_by_torch_func(entry):
    function, inputs = of_tensors(entry, entry.differentiable)
    total, first = total_of(function), inputs[0].clone().requires_grad_()
    with unless_refused(entry, "torch.func"):
        result = torch.func.grad(lambda x: total(x, *inputs[1:])[0])(inputs[0])
        assert_same(result, torch.autograd.grad(total(first, *inputs[1:]), first)[0])


def test_forward_mode_by_hand(route):
    box, other = moved((torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 1, 3, 3]])), route.device)
    with (
        route.active(launches=False),
        pytest.raises(NotImplementedError, match="forward-mode derivative of box_overlap"),
    ):
        torch.func.jacfwd(tritonops.box_iou)(box, other)


def test_indices_need_no_derivative(route):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [2, 2, 6, 6]], device=route.device)

    def kept_total(scores):
        return scores[tritonops.nms(boxes, scores, 0.5)].sum()

    with route.active():
        for transform in torch.func.grad, torch.func.jacfwd:
            assert transform(kept_total)(boxes.new_tensor([3, 2, 1])).tolist() == [1, 0, 1]


@entries(lambda entry: entry.syncs == 0 and tensors_in(entry.samples[0].make()))
def test_vmap(entry):
    function, inputs = of_tensors(entry)
    other = inputs[0].flip(-1)
    expected = [torch.stack(pair) for pair in zip(function(*inputs), function(other, *inputs[1:]), strict=True)]
    assert_same(list(torch.vmap(lambda x: function(x, *inputs[1:]))(torch.stack([inputs[0], other]))), expected)


def test_vmap_of_results_that_differ_in_size():
    boxes = torch.tensor([[[0.0, 0, 4, 4]] * 2, [[0.0, 0, 4, 4], [5, 5, 9, 9]]])
    with pytest.raises(NotImplementedError, match="vmap can't stack the results of tritonops' nms"):
        torch.vmap(lambda image: tritonops.nms(image, torch.ones(2), 0.5))(boxes)


def traced(function, *example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torchscript.trace(function, example, check_trace=False)


@entries()
def test_tracing(entry):
    function, inputs = of_tensors(entry)
    with unless_refused(entry, "torch.jit.trace"):
        graph = traced(function, *inputs)
        longer = [torch.cat([tensor, 2 * tensor]) for tensor in inputs]
        assert_same(graph(*longer), function(*longer))


def test_tracing_freezes_no_size_or_count():
    with pytest.raises(NotImplementedError, match="argument size"):
        traced(
            lambda boxes, image: tritonops.clip_boxes_to_image(boxes, image.shape), torch.ones(1, 4), torch.ones(8, 8)
        )
    for shape in (1, 5, 20), (1, 20, 6):
        with pytest.raises(NotImplementedError, match="would freeze"):
            traced(tritonops.compat.ultralytics.non_max_suppression, torch.zeros(shape))


@entries(lambda entry: entry.compiles)
@pytest.mark.slow
def test_export_bounds_no_size(entry):
    """A size may be fixed, as that of a box is, or tied to another. But one that is free has no upper limit."""
    function, inputs = of_tensors(entry)
    free = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in inputs]
    program = torch.export.export(Calling(function), (list(inputs),), dynamic_shapes=[free])
    limits = {str(size): limit.upper for size, limit in program.range_constraints.items() if str(size)[0] == "s"}
    assert limits
    assert {size: limit for size, limit in limits.items() if limit < 2**62} == {}
    assert_same(program.module()(list(inputs)), function(*inputs))


@pytest.mark.parametrize("name", OPERATORS)
def test_what_waits_for_the_device_is_kept_out_of_cuda_graphs(name):
    operator = OPERATORS[name]
    waits = "unknown_size" in inspect.getsource(operator.declaration)
    assert (torch.Tag.cudagraph_unsafe in operator.overload.tags) == waits
    assert torch.Tag.cudagraph_unsafe in operator.host_overload.tags


def test_the_reference_route_takes_the_overload_that_waits():
    with reference.active(), OperatorCalls() as seen:
        tritonops.degenerate_boxes(torch.ones(1, 4))
    assert [overload for overload, _ in seen.calls] == [OPERATORS["degenerate_boxes"].host_overload]


# The arguments with a row for each box, mask or image, if they aren't all of the tensors.
ROWS = {
    "box_iou": ["boxes1", "bboxes1"],
    "match_boxes": ["gt_boxes"],
    "max_iou_assign": ["gt_boxes"],
    "probiou": ["boxes1"],
    "mask_iou": ["masks2", "crowd"],
    "dense_box_loss": ["pred_bboxes", "target_bboxes", "weights", "pred_dist"],
    "task_aligned": ["pd_scores", "pd_bboxes", "gt_labels", "gt_bboxes", "mask_gt"],
    "bbox_overlaps": ["bboxes1"],
    "boxes_iou3d": ["boxes_a"],
    "boxes_overlap_bev": ["boxes_a"],
    "deform_roi_pool": ["rois", "offset"],
    "masked_conv2d": ["features", "mask"],
    "active_rotated_filter": ["input"],
    "points_in_polygons": ["points"],
    "stack_farthest": ["xyz"],
    "stack_three_interpolate": ["idx", "weight"],
    "stack_three_nn": ["unknown"],
    "voxel_query": ["new_xyz", "new_coords"],
    "roipoint": ["points", "point_features", "boxes3d"],
    "roi": ["boxes", "rois", "trans"],
    "deform_conv2d": ["input", "offset", "mask"],
    "deform_sample": ["input", "offset", "weight"],
    "ms_deform_attn_from_offsets": ["value", "reference_points", "offsets", "logits"],
    "ms_deform_attn": ["value", "sampling_locations", "attention_weights"],
    "rpn_proposals": ["objectness", "deltas", "image_sizes"],
    "mmcv.sigmoid_focal_loss": ["input", "target"],
}


# The first takes exactly one image, and the others return a list as long as their batch.
FIXED_BATCH = ("proposal", "marching_cubes", "compat.ultralytics.non_max_suppression")


def with_rows_chosen_by_data(entry):
    """The entry as a function of a mask over its rows. Each tensor gets a size of its own from it."""
    arguments = entry.samples[0].make()
    names = next(
        (names for part, names in ROWS.items() if part in entry.name and "box_iou_loss" not in entry.name), arguments
    )
    names = [name for name in names if isinstance(arguments.get(name), torch.Tensor | tritonops.PackedMasks)]

    def function(mask):
        return tuple(tensors_in(entry.function(**arguments | {name: arguments[name][mask > 0] for name in names})))

    return function, len(arguments[names[0]])


@entries(lambda entry: entry.compiles and entry.name not in FIXED_BATCH)
@pytest.mark.parametrize("transform", ["export", "compile"])
@pytest.mark.slow
def test_sizes_that_depend_on_the_data(entry, transform):
    function, rows = with_rows_chosen_by_data(entry)
    torch.compiler.reset()
    if transform == "export":
        graph = torch.export.export(Calling(function), ([torch.ones(rows)],)).module()
    else:
        graph = torch.compile(Calling(function), fullgraph=True, backend="aot_eager")
    for mask in torch.ones(rows), torch.arange(rows) % 2.0, torch.zeros(rows):
        assert_same(graph([mask]), function(mask))


def test_a_limit_holds_in_an_exported_program():
    free = [[{2: Dim("height")}, None]]
    program = torch.export.export(
        Calling(lambda *x: tritonops.roi_align(*x, 1)), ([torch.ones(1, 1, 3, 1), ROI],), dynamic_shapes=free
    )
    assert program.module()([torch.ones(1, 1, 900, 1), ROI]).item() == 1
    with pytest.raises(RuntimeError, match=r"a map over 2\*\*24 cells high"):
        program.module()([torch.ones(1).expand(1, 1, 2**24 + 1, 1), ROI])


ROI = torch.tensor([[0.0, 0, 0, 1, 1]])
