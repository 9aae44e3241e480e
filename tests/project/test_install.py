"""The package as users get it: built, and installed into a new environment outside the checkout.

To spare a download of torch, that environment borrows its other packages from this one.
"""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.fresh_process import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")]
README_EXAMPLE, BENCHMARK_EXAMPLE = (
    "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S))
    for page in ("README.md", "docs/guides/benchmark.md")
)
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
OPTIONAL = ("torchvision", "matplotlib", "PIL", "pytest", "_pytest")


def run(*command, cwd):
    variables = environment(PYTHONPATH="")
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


def installed(source, folder, without=()):
    """The Python of a new environment that has `source`, and lacks the optional packages and those in `without`."""
    venv.create(folder / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if "tritonops" not in item.name and re.split(r"[-.]", item.name)[0] not in (*OPTIONAL, *without):
            (packages / item.name).symlink_to(item)
    python = folder / "env/bin/python"
    status, text = run(*PIP, "--python", python, "install", *OFFLINE, source, cwd=folder)
    assert status == 0, text
    assert (packages / "tritonops/py.typed").is_file()
    assert (packages / "tritonops_reference/py.typed").is_file()
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    status, text = run(*PIP, "wheel", *OFFLINE, ROOT, cwd=folder)
    assert status == 0, text
    return next(folder.glob("tritonops-*-py3-none-any.whl"))


def test_from_a_wheel(wheel, tmp_path):
    python = installed(wheel, tmp_path)
    status, text = run(python, "-m", "tritonops", "check", "--jobs=1", "roi_pool", "marching_cubes", cwd=tmp_path)
    assert (status, "Passed: " in text) == (0, True), text
    status, text = run(python, "-m", "tritonops", "bench", "nms", "patch_torchvision", cwd=tmp_path)
    assert status == 0, text
    assert re.search(r"4,819 proposals +ours +\d.*\n +torchvision +not installed", text)
    assert "torchvision isn't installed" in text
    status, text = run(python, "-c", f"{README_EXAMPLE}\n{BENCHMARK_EXAMPLE}\nprint(tritonops.__file__)", cwd=tmp_path)
    assert status == 0, text
    assert "the kernel agrees with the reference" in text
    assert len(re.findall(r"my_iou +agrees +\d", text)) == 2, text
    assert str(tmp_path / "env") in text


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_from_a_git_url(tmp_path):
    """It builds the wheel's files from the commit, so this only shows that none was left out of that."""
    python = installed(f"git+{ROOT.as_uri()}", tmp_path)
    status, text = run(python, "-m", "tritonops", "bench", "--seconds=0", "check_boxes", cwd=tmp_path)
    assert status == 0, text


def test_without_triton(wheel, tmp_path):
    python = installed(wheel, tmp_path, without=["triton"])
    status, text = run(python, "-c", README_EXAMPLE, cwd=tmp_path)
    assert (status, "Triton isn't installed" in text) == (0, True), text
    status, text = run(python, "-m", "tritonops", "check", cwd=tmp_path)
    assert (status, "NOT CHECKED" in text) == (2, True), text


def test_the_reference_without_torch(wheel, tmp_path):
    python = installed(wheel, tmp_path, without=["torch", "triton"])
    call = "import numpy as np; from tritonops_reference.nms.nms import nms; print(nms(np.eye(4), np.arange(4), 0.5))"
    assert run(python, "-c", call, cwd=tmp_path) == (0, "[3 2 1 0]\n")
