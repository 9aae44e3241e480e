"""`python -m tritonops run`, on scripts that don't mention tritonops."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import tritonops
from tests.support import mm_models
from tests.support.fresh_process import ROOT, run_python
from tests.support.routes import operators_run
from tritonops.__main__ import main

SCRIPT = """
import importlib.util, multiprocessing, os, sys

def report():
    assert importlib.util.find_spec("torchvision").origin
    before = "torch" in sys.modules
    from torchvision.ops import nms
    print(repr((before, nms.__code__.co_name != "nms", "ultralytics" in sys.modules)), flush=True)

if __name__ == "__main__":
    print(repr((sys.argv[1:], os.path.dirname(__file__) == sys.path[0], os.environ.get("SITE"))), flush=True)
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(7)
"""


def started(*arguments, python=("-m", "tritonops")):
    """The command and the patches that `run` would start."""
    with (
        mock.patch("os.execve", side_effect=SystemExit) as execve,
        mock.patch.multiple(sys, argv=["__main__.py", *arguments], orig_argv=["python", *python, *arguments]),
        pytest.raises(SystemExit),
    ):
        main()
    _, command, variables = execve.call_args.args
    return command[1:], set(json.loads(variables["TRITONOPS_RUN"])["patches"])


def test_on_windows_it_waits_for_the_script(tmp_path):
    (tmp_path / "a script.py").write_text(
        "import os, sys; print(sys.argv[1:], 'TRITONOPS_RUN' in os.environ); sys.exit(7)"
    )
    prelude = "import os, sys; from tritonops.patches import _run; sys.platform, os.execve = 'win32', None"
    done = run_python(
        "-c",
        f"{prelude}; _run._python_options = list; _run.start(sys.argv[1:])",
        "run",
        tmp_path / "a script.py",
        "a b",
    )
    assert (done.returncode, done.stdout) == (7, "['a b'] True\n"), done.stderr


@mm_models.installed
def test_the_command_line():
    everything = {"mmcv", "rfdetr", "torchvision", "transformers", "ultralytics"}
    assert started("run", "a.py", "--patch", "x", "-m", "-h") == (["a.py", "--patch", "x", "-m", "-h"], everything)
    assert started("run", "a.py", "--", "x")[0] == ["a.py", "--", "x"]
    assert started("run", "--patch", "mmcv", "--patch=torchvision", "-m", "a") == (["-m", "a"], {"mmcv", "torchvision"})
    assert started("--local-rank=1", "run", "a.py", "x")[0] == ["a.py", "--local-rank=1", "x"]
    for python in (
        ("-u", "-m", "tritonops"),
        ("-um", "tritonops"),
        ("-u", "-mtritonops"),
        ("-umtritonops",),
        ("-um", "tritonops.__main__"),
    ):
        assert started("run", "a.py", python=python)[0] == ["-u", "a.py"]


def test_a_library_that_is_not_installed(capsys):
    with mock.patch("importlib.util.find_spec", return_value=None), pytest.raises(SystemExit, match="2"):
        main(["run", "--patch", "mmcv", "a.py"])
    assert "--patch mmcv needs mmcv to be installed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_and_its_children_are_patched_on_import(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nos.environ['SITE'] = os.environ.get('SITE', '') + 'x'")
    path = f"{tmp_path / 'site'}:{ROOT}:{ROOT / 'reference'}"
    done = run_python("-m", "tritonops", "run", tmp_path / "script.py", "--lr", "1", PYTHONPATH=path)
    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == ["(['--lr', '1'], True, 'xx')", *["(False, True, False)"] * 2]


COUNTED = """
import subprocess, sys, torch, torchvision

boxes = torch.tensor([[0.0, 0, 1, 1]])
torchvision.ops.nms(boxes, torch.ones(1), 0.5)
torchvision.ops.box_iou(boxes, boxes)
torchvision.ops.complete_box_iou_loss(boxes, boxes, eps=0.1)
if len(sys.argv) > 1:
    import tritonops
    from tritonops.patches._engine.patch import installed

    assert installed["torchvision"].selection.skip == ("iou",)  # which Ultralytics' patch passes on to its workers
    tritonops.patch_torchvision().undo()
    with tritonops.patch_torchvision():
        torchvision.ops.nms(boxes, torch.ones(1), 0.5)
    subprocess.run([sys.executable, __file__], check=True)
"""


@pytest.mark.slow
def test_the_last_line_counts_the_children_too(tmp_path):
    (tmp_path / "script.py").write_text(COUNTED)
    done = run_python(
        "-m", "tritonops", "run", "--skip", "iou,anchors", tmp_path / "script.py", "parent", TMPDIR=str(tmp_path)
    )
    assert done.stderr == "tritonops: served torchvision (nms 3); stepped aside for torchvision (box_loss 2)\n"
    assert not [*tmp_path.glob("tritonops-*")]


@pytest.mark.parametrize(
    ("options", "said"),
    [([], "tritonops: served nothing\n"), (["--quiet"], "")],
)
def test_a_script_that_needs_no_patch_never_loads_torch(tmp_path, options, said):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = run_python("-m", "tritonops", "run", *options, "-m", "this", PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert (done.returncode, done.stderr) == (0, said)


UNREAD_NMS = {
    "ultralytics/__init__.py": "__version__ = '9.0.0'",
    "ultralytics/utils/__init__.py": "",
    "ultralytics/utils/nms.py": "def non_max_suppression(prediction, **more): return 'theirs'",
    "ultralytics/utils/tal.py": "def make_anchors(): pass",
    "ultralytics/utils/loss.py": "raise SystemExit('the script never asked for this')",
    "script.py": """
import sys, ultralytics
assert "tritonops" not in sys.modules
from ultralytics.utils import nms, tal
assert type(nms.__loader__) is type(nms.__spec__.loader) is type(ultralytics.utils.__loader__)
assert [nms.non_max_suppression(None) for _ in range(3)] == ["theirs"] * 3
""",
}


def test_modules_are_patched_one_by_one_and_verbose_says_why_not(tmp_path):
    write(tmp_path, UNREAD_NMS)
    done = run_python("-m", "tritonops", "run", "--verbose", "--only=nms,anchors", tmp_path / "script.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("UserWarning: tritonops left ultralytics.utils.nms.non_max_suppression alone") == 1
    assert done.stderr.splitlines()[-2:] == [
        "  left alone: ultralytics.utils.tal.make_anchors (make_anchors differs from ultralytics 8.4.190)",
        "tritonops: served nothing; stepped aside for ultralytics (nms 3); left alone ultralytics (anchors, nms)",
    ]


def test_a_name_that_is_no_part_of_the_chosen_patches(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--patch", "torchvision", "--only", "nms,attention", "a.py"])
    assert "--only must be among assigner, box_loss" in capsys.readouterr().err


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


OLD_LIBRARIES = {
    "transformers/__init__.py": "__version__ = '4.57.1'\nclass BertConfig: pass",
    "transformers/loss/__init__.py": "",
    "transformers/utils.py": "def is_accelerate_available(): return False",
    "torchvision/__init__.py": "raise RuntimeError('operator torchvision::nms does not exist')",
    "ultralytics/__init__.py": "__version__ = '8.0.0'",
    "mmcv/__init__.py": "__version__ = '0.2.0'",
    "script.py": """
from transformers import BertConfig
import mmcv, ultralytics
try:
    import torchvision
except RuntimeError as error:
    print(error)
import tritonops
for name in "mmcv", "torchvision", "transformers", "ultralytics":
    patch = getattr(tritonops, f"patch_{name}")()
    assert patch.skipped
    print(name, sum(part.startswith(name) for part in patch.replaced))
""",
}


def test_old_and_broken_libraries_stop_no_script(tmp_path):
    write(tmp_path, OLD_LIBRARIES)
    done = run_python("-m", "tritonops", "run", tmp_path / "script.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "operator torchvision::nms does not exist",
        "mmcv 0",
        "torchvision 0",
        "transformers 0",
        "ultralytics 0",
    ]


def tiny_coco(folder, settings):
    Image.effect_noise((mm_models.WIDTH, mm_models.HEIGHT), 64).convert("RGB").save(folder / "a.png")
    images = [{"id": k, "file_name": "a.png", "width": mm_models.WIDTH, "height": mm_models.HEIGHT} for k in range(4)]
    boxes = [{"id": k, "image_id": k, "category_id": 1, "bbox": [k, 9, 50, 60], "area": 3000} for k in range(4)]
    labels = {"images": images, "annotations": [box | {"iscrowd": 0} for box in boxes]}
    (folder / "a.json").write_text(json.dumps(labels | {"info": {}, "categories": [{"id": 1, "name": "person"}]}))
    for loader in settings.train_dataloader, settings.val_dataloader:
        loader.update(num_workers=0, persistent_workers=False, batch_size=2)
        loader.dataset.update(data_root=str(folder), ann_file="a.json", data_prefix={"img": ""})
        loader.dataset.metainfo = {"classes": ("person",)}
        loader.dataset.pipeline = [
            step | ({"scale": (128, 96)} if "scale" in step else {}) for step in loader.dataset.pipeline
        ]
    settings.model.roi_head.bbox_head.num_classes = 1
    settings.val_evaluator.ann_file = str(folder / "a.json")
    settings.update(work_dir=str(folder))


@pytest.mark.slow
@mm_models.installed
def test_mmdetections_own_script_trains_under_torchrun_and_resumes(tmp_path):
    with tritonops.patch_mmcv():
        from mmengine.runner import Runner

        settings = mm_models.config("faster_rcnn")
        tiny_coco(tmp_path, settings)
        settings.train_cfg.max_epochs = 1
        settings.dump(tmp_path / "config.py")
        script = Path(settings.filename).parents[2] / "tools/train.py"
        torchrun = "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
        command = "--local-addr=127.0.0.1", "-m", "tritonops", "run", script, tmp_path / "config.py"
        done = run_python(*torchrun, *command)
        assert done.returncode == 0, done.stderr[-3000:]
        assert "coco/bbox_mAP" in done.stdout

        settings.resume, settings.train_cfg.max_epochs, settings.val_cfg = True, 2, None
        settings.val_dataloader = settings.val_evaluator = None
        runner = Runner.from_cfg(settings)
        with (
            operators_run() as ran,
            mock.patch.object(runner.model, "train_step", wraps=runner.model.train_step) as step,
        ):
            runner.train()
    assert (step.call_count, runner.iter) == (2, 4)
    assert {"max_iou_assign", "nms", "pyramid_roi_align", "roi_align_backward"} <= ran.keys()
    assert b"tritonops" not in (tmp_path / "epoch_2.pth").read_bytes()
    assert all(parameter.isfinite().all() for parameter in runner.model.parameters())
