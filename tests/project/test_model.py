"""`make model`, and the page that it writes."""

import re

import pytest

from bench import model, tables
from tests.support.fresh_process import run_python


def cells(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in re.findall(r"^\| ?`.*", text, re.M)]


def test_the_page_has_every_workload_and_the_known_error():
    page = model.PAGE.read_text(encoding="utf-8")
    listed = [tables.workload_cells(one.op, one.direction, one.model, one.size) for one in model.WORKLOADS]
    assert [row[:2] for row in cells(page)] == listed, "run `make model`"
    assert "has not been fitted" in model.known_error()
    assert model.known_error() in page, "run `make model`"


@pytest.mark.slow
def test_a_row_is_modelled_beside_torchvisions_kernel():
    done = run_python("-m", "bench.model", "psroi_pooling")
    assert done.returncode == 0, done.stderr
    forward, backward = (dict(zip(model.HEADER, row, strict=True)) for row in cells(done.stdout))
    assert (forward["Launches"], backward["Launches"]) == ("1", "2")
    for row in forward, backward:
        assert 2 * int(row["Launches"]) <= int(row["Floor"]) <= int(row["Device"]) < int(row["Latency"])
        assert int(row["torchvision"]) > model.PEER_HOST_US
