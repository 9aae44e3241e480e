"""Imports tritonops without private names of torch's, and tries all that those serve.

`python -m tests.support.without_names [--together] NAME...` prints what tritonops found missing in each try. torch
needs the names itself, so they are gone only during the import.
"""

import contextlib
import json
import multiprocessing
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch._dynamo
import torchvision
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import torchscript

BOX, OTHER = torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 1, 3, 3]])
SLOPES = torch.tensor([[2, 2, 6, 6]]) / 49


@contextlib.contextmanager
def removed(name):
    path, _, key = name.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(path)
    value = vars(owner)[key]
    if isinstance(owner, type):  # it would inherit another
        removal = mock.patch.object(owner, key, None)
    else:
        removal = contextlib.nullcontext(delattr(owner, key))
    with removal:
        yield
    setattr(owner, key, value)


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def try_the_operators(tritonops):
    box = BOX.clone().requires_grad_()
    for iou in tritonops.box_iou, torch.compile(tritonops.box_iou, backend="aot_eager", fullgraph=True, dynamic=True):
        result = iou(box, OTHER)
        assert result.item() == pytest.approx(1 / 7)
        torch.testing.assert_close(torch.autograd.grad(result, box)[0], SLOPES)
    with Noting() as mode:
        tritonops.box_iou(BOX, OTHER)
    assert "tritonops::box_overlap" in mode.names
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        tritonops.box_iou(BOX, OTHER)
    assert "tritonops::box_overlap" in [event.name for event in trace.events()]
    assert torch.vmap(tritonops.box_iou)(BOX[None], OTHER[None]).item() == pytest.approx(1 / 7)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        tritonops.box_iou(forward_ad.make_dual(BOX, BOX), OTHER)
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.jacrev(tritonops.box_iou)(BOX, OTHER)
    with contextlib.suppress(pytest.skip.Exception), pytest.raises(NotImplementedError, match="would freeze"):
        torchscript.trace(tritonops.box_iou, (BOX, OTHER))


def try_the_assertions(torch_private):
    torch_private.assert_later(torch.tensor(True), "it holds")
    with pytest.raises(RuntimeError, match="it fails"):
        torch_private.assert_later(torch.tensor(False), "it fails")
    with pytest.raises(RuntimeError):
        torch_private.assert_of_sizes(False)


def try_a_patch(tritonops):
    ops, features = torchvision.ops, torch.ones(1, 1, 4, 4)
    with tritonops.patch_torchvision():
        with Noting() as mode:
            assert ops.box_iou(BOX, OTHER).item() == pytest.approx(1 / 7)
        assert "tritonops::box_overlap" in mode.names
        compiled = torch.compile(ops.box_iou, backend="eager", fullgraph=True)
        assert compiled(BOX, OTHER).item() == pytest.approx(1 / 7)
        for jacobian in torch.func.jacfwd, torch.func.jacrev:
            torch.testing.assert_close(jacobian(ops.box_iou)(BOX, OTHER)[0, 0], SLOPES)
        with forward_ad.dual_level():
            iou = ops.box_iou(forward_ad.make_dual(BOX, torch.ones(1, 4)), OTHER)
            assert forward_ad.unpack_dual(iou).tangent.item() == pytest.approx(16 / 49)
        assert torch.fx.symbolic_trace(ops.RoIAlign(1, 1.0, 2))(features, [BOX]).item() == 1


def missing_without(names):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(removed(name))
        import tritonops
        from tritonops._core import torch_private
    try_the_operators(tritonops)
    try_the_assertions(torch_private)
    try_a_patch(tritonops)
    return torch_private.missing


def in_a_fork(names):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(missing_without, names).result()


if __name__ == "__main__":
    if sys.argv[1] == "--together":
        print(json.dumps({"all": missing_without(sys.argv[2:])}))
    else:
        print(json.dumps({name: in_a_fork([name]) for name in sys.argv[1:]}))
