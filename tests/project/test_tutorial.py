"""The tutorial's Python runs as one program on a CPU, and prints what the page says that it does."""

import re

import pytest

from tests.support.fresh_process import ROOT, run_python

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def test_the_tutorial(tmp_path):
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
    refuse_downloads = "import torch.hub; torch.hub.download_url_to_file = None\n"
    done = run_python("-c", refuse_downloads + program, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", TORCH_HOME=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "tritonops left" not in done.stderr

    assert done.stdout.startswith("[0, 2]\n")
    before, after = map(float, re.search(r"loss (\S+) without the patch, (\S+) with it", done.stdout).groups())
    assert after == pytest.approx(before, rel=1e-3)
    assert re.search(r"^tritonops replaced [1-9]\d* parts of torchvision$", done.stdout, re.M)
    promised = set(re.findall(r"`(tritonops::\w+)`", PAGE))
    assert promised
    assert promised <= set(re.findall(r"^(tritonops::\w+) [1-9]", done.stdout, re.M))
