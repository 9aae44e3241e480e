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
README_EXAMPLE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S))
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


def assert_works(python, folder, *operators):
    status, text = run(python, "-m", "tritonops", "check", *operators, cwd=folder)
    assert (status, "Passed: " in text) == (0, True), text
    status, text = run(python, "-c", f"{README_EXAMPLE}\nprint(tritonops.__file__)", cwd=folder)
    assert status == 0, text
    assert "the kernel agrees with the reference" in text
    assert str(folder / "env") in text


def test_from_a_wheel(wheel, tmp_path):
    assert_works(installed(wheel, tmp_path), tmp_path, "nms", "roi_pool", "marching_cubes")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_from_a_git_url(tmp_path):
    assert_works(installed(f"git+{ROOT.as_uri()}", tmp_path), tmp_path, "batched_nms")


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
