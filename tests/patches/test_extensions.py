"""When `patch_extensions` answers an import, and when it doesn't."""

import importlib
import importlib.util
import re
import sys

import pytest
import torch
from pycocotools.cocoeval import COCOeval

import tritonops
from tests.support.extensions import clone  # noqa: F401
from tests.support.fresh_process import ROOT, run_python
from tritonops.patches._libraries import SUPPLIED

MSDA = "MultiScaleDeformableAttention"
MASK = torch.ones(1, 1, 2, 2, dtype=torch.uint8)


def is_ours(name):
    return "supplied by tritonops" in repr(importlib.import_module(name))


def test_it_counts_calls_and_is_undone(clone):
    with tritonops.patch_extensions(skip=MSDA) as patch:
        from sam2 import _C

        assert _C.get_connected_componnets(MASK)[1].max() == 4
        assert importlib.util.find_spec(MSDA) is None
    assert (patch.served, set(patch.replaced)) == ({"sam2._C": 1}, set(SUPPLIED) - {MSDA})
    with pytest.raises(NotImplementedError, match=r"sam2\._C\.get_connected_componnets can't run"):
        _C.get_connected_componnets(MASK)
    with pytest.raises(ImportError):
        from sam2 import _C


def test_a_real_one_that_loads_is_left_alone_unless_it_is_named(clone):
    clone({f"{MSDA}.py": "built = True", "user.py": f"import {MSDA} as theirs"})
    with tritonops.patch_extensions() as patch:
        user = importlib.import_module("user")
        assert (user.theirs.built, patch.skipped) == (True, {MSDA: "the compiled one loads"})
    with tritonops.patch_extensions(only=MSDA):
        assert (is_ours(MSDA), user.theirs) == (True, sys.modules[MSDA])
    assert user.theirs.built
    del sys.modules[MSDA]
    with tritonops.patch_extensions(only=MSDA):
        assert is_ours(MSDA)


@pytest.mark.parametrize("files", [{f"{MSDA}.py": "raise ImportError('undefined symbol')"}, {f"{MSDA}/notes.txt": ""}])
def test_a_broken_build_or_a_folder_counts_as_none(clone, files):
    clone(files)
    with tritonops.patch_extensions():
        assert is_ours(MSDA)


def test_a_folder_of_that_name_keeps_its_modules(clone):
    clone({"DCNv3/own.py": "value = 3"})
    with tritonops.patch_extensions():
        assert (importlib.import_module("DCNv3.own").value, is_ours("DCNv3")) == (3, True)


def test_a_callers_autograd_function_can_be_changed_in_place_and_compiled(clone):
    class Grouping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, indices):
            ctx.save_for_backward(indices)
            return _ext.group_points(features, indices)

        @staticmethod
        def backward(ctx, grad):
            return _ext.group_points_grad(grad, *ctx.saved_tensors, 3), None

    def loss(features):
        return Grouping.apply(features, torch.tensor([[[0, 2], [2, 2]]], dtype=torch.int32)).sub_(1).sum()

    features = torch.ones(1, 1, 3, requires_grad=True)
    with tritonops.patch_extensions():
        from pointnet2_ops import _ext

        for function in loss, torch.compile(loss, backend="eager"):
            assert torch.autograd.grad(function(features), features)[0].tolist() == [[[1, 0, 3]]]


def test_ext_is_supplied_to_dcnv2_alone(clone):
    clone({"other.py": "import _ext"})
    with tritonops.patch_extensions():
        assert importlib.import_module("dcn_v2").backend.dcn_v2_backward
        with pytest.raises(ModuleNotFoundError, match="_ext"):
            importlib.import_module("other")


def test_a_package_that_has_caught_the_failed_import_is_mended(clone):
    name = "groundingdino.models.GroundingDINO.ms_deform_attn"
    source = "try: from groundingdino import _C\nexcept ImportError: pass\nentry = lambda: _C.ms_deform_attn_forward"
    clone({f"{name.replace('.', '/')}.py": source})
    module = importlib.import_module(name)
    with pytest.raises(NameError):
        module.entry()
    with tritonops.patch_extensions():
        assert module.entry() is sys.modules["groundingdino._C"].ms_deform_attn_forward


def test_detectron2_keeps_its_fallback_for_coco_evaluation(clone):
    clone({"detectron2/evaluation/fast_eval_api.py": "from detectron2 import _C"})
    with tritonops.patch_extensions() as patch:
        assert importlib.import_module("detectron2.evaluation.fast_eval_api").COCOeval_opt is COCOeval
        from detectron2 import _C

        with pytest.raises(NotImplementedError, match=r"detectron2\._C\.COCOevalAccumulate"):
            _C.COCOevalAccumulate()
        assert ("tritonops" in _C.get_compiler_version(), _C.get_cuda_version(), _C.has_cuda()) == (
            True,
            "not available",
            False,
        )
    assert not patch.served
    del sys.modules["detectron2.evaluation.fast_eval_api"]
    clone({"detectron2/_C.py": "built = True"})
    with tritonops.patch_extensions():
        assert importlib.import_module("detectron2.evaluation.fast_eval_api")._C.built


def test_deformable_detrs_misreading_of_torchvisions_version(clone):
    clone({"util/misc.py": "from torchvision.ops.misc import _NewEmptyTensorOp", "main.py": "import util.misc"})
    with tritonops.patch_extensions():
        operator = importlib.import_module("main").util.misc._NewEmptyTensorOp
    assert operator.apply(torch.ones(0, 3, 2, 2, requires_grad=True), [0, 3, 5, 7]).shape == (0, 3, 5, 7)
    assert not hasattr(sys.modules["torchvision.ops.misc"], "_NewEmptyTensorOp")


ASKS = "import DCNv3\nimport pkg_resources\nversion = lambda: float(pkg_resources.get_distribution('DCNv3').version)"
PKG_RESOURCES = """
import types
class Distribution(types.SimpleNamespace):
    def __init__(self, location, **fields): super().__init__(**fields)
working_set = types.SimpleNamespace(add=lambda found: known.update({found.project_name: found}))
known = {}
get_distribution = known.__getitem__
"""


@pytest.mark.parametrize("has_pkg_resources", [False, True])
def test_dcnv3_has_a_version(clone, monkeypatch, has_pkg_resources):
    monkeypatch.delitem(sys.modules, "pkg_resources", raising=False)
    clone({"asks.py": ASKS} | ({"pkg_resources.py": PKG_RESOURCES} if has_pkg_resources else {}))
    is_there = importlib.util.find_spec("pkg_resources") is not None
    with tritonops.patch_extensions():
        asks = importlib.import_module("asks")
        assert ("pkg_resources" in sys.modules, asks.version()) == (is_there, 1.1)


SCRIPT = """
import sys, sam2
assert "torch" not in sys.modules
import dcn_v2, torch, tritonops
assert "_ext" not in sys.modules
with tritonops.patch_extensions() as patch:
    from sam2 import _C
assert not patch.skipped
_C.get_connected_componnets(torch.ones(1, 1, 2, 2))
"""


@pytest.mark.slow
def test_run_supplies_them(clone, tmp_path):
    clone({"script.py": SCRIPT})
    done = run_python("-m", "tritonops", "run", tmp_path / "script.py")
    assert (done.returncode, done.stderr) == (0, "tritonops: served extensions (sam2._C 1)\n")


def test_the_guide_lists_every_entry_point():
    guide = (ROOT / "docs/guides/extensions.md").read_text(encoding="utf-8")
    for name, file in SUPPLIED.items():
        adapters = importlib.import_module(f"tritonops.compat.extensions.{file}")
        (row,) = re.findall(rf"^\|[^|]*`{re.escape(name)}`[^|]*\|([^|]*)\|([^|]*)\|$", guide, re.M)
        have = {*adapters.__all__, *getattr(adapters, "OPERATORS", ())}
        assert [set(re.findall(r"`(\w+)`", cell)) for cell in row] == [have, set(getattr(adapters, "LACKING", ()))]
        assert f'`"{name}"`' in tritonops.patch_extensions.__doc__
