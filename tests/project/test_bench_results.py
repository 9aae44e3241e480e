"""The result file, and the tables and plots that are made from it."""

import copy
import platform

import pytest
from PIL import Image

from bench import figures, pages, tables
from bench.stage import ROOT
from tritonops.diagnostics.benchmark import results
from tritonops.diagnostics.benchmark.anonymous import anonymous

FORMATS = ROOT / "tests/formats"


@pytest.fixture
def result():
    return results.load(FORMATS / "benchmarks-v1.json")


def on_a_made_up_gpu(result):
    """With one workload, which takes 1 ms against peers of 8 and 4."""

    def cost(median, **counts):
        return {"rounds": 3, "seconds": dict.fromkeys(("min", "q1", "median", "q3", "max"), median), **counts}

    peers = [
        {"name": name, "status": "agrees", "note": None, "cost": cost(time, host_seconds=9e-5, peak_bytes=0, syncs=5)}
        for name, time in (("slow", 8e-3), ("quick", 4e-3))
    ]
    peers.append({"name": "wrong", "status": "disagrees", "note": "not close", "cost": None})
    ours = cost(1e-3, host_seconds=5e-5, device_seconds=7e-4, peak_bytes=3 * 2**20, syncs=1)
    row = result["benchmarks"][0] | {"ours": ours, "launches": 7, "peers": peers}
    return copy.deepcopy(result | {"device": {"type": "cuda", "name": "Made Up"}, "benchmarks": [row]})


def first_row(result):
    line = next(line for line in tables.section(result).splitlines() if line.startswith("| `"))
    return [cell.strip() for cell in line.strip("|").split("|")][2:]


@pytest.mark.parametrize("version", range(1, results.VERSION + 1))
def test_files_of_every_version_open(version):
    result = results.load(FORMATS / f"benchmarks-v{version}.json")
    assert "`nms`" in tables.section(result)
    assert "Empty `custom_op`" in tables.section(result)
    assert figures.panels(result)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: result.pop("format"), "isn't a result of tritonops"),
        (lambda result: result.update(format_version=results.VERSION + 1), "this release reads up to"),
        (lambda result: result.update(format_version="1"), "format_version is '1'"),
        (lambda result: result.pop("device"), "result has no 'device'"),
        (lambda result: result["benchmarks"][0].update(peers=None), r"benchmarks\[0\].peers must be of type list"),
        (lambda result: result["benchmarks"][0]["ours"]["seconds"].update(median=float("nan")), "must be finite"),
    ],
)
def test_files_that_cannot_be_read_say_why(tmp_path, result, spoil, message):
    spoil(result)
    results.save(result, tmp_path / "spoiled.json")
    with pytest.raises(results.ResultError, match=f"spoiled.json.*{message}"):
        results.load(tmp_path / "spoiled.json")


@pytest.mark.parametrize("content", [b"", b'{"format": "tritonops-bench', b"\x89PNG", b"[]"])
def test_other_content_is_refused(tmp_path, content):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(results.ResultError, match=r"other\.json"):
        results.load(tmp_path / "other.json")


def test_unknown_fields_are_kept(tmp_path, result):
    results.save(result | {"later": 1}, tmp_path / "later.json")
    assert results.load(tmp_path / "later.json")["later"] == 1


def test_the_ratio_is_against_the_fastest_peer_that_agrees(result):
    result = on_a_made_up_gpu(result)
    assert first_row(result) == ["1", "quick", "4", "4", "50 (90)", "700 (-)", "3 (0)", "7 (-)", "1 (5)"]
    assert "disagrees" in tables.section(result)
    result["benchmarks"][0]["passed"] = False
    assert first_row(result)[:4] == ["**failed**", "-", "-", "-"]


def test_only_cpu_figures_say_that_no_kernel_ran(result):
    assert "No Triton kernel ran" in tables.section(result)
    assert "No Triton kernel ran" not in tables.section(on_a_made_up_gpu(result))


def test_figures_show_the_newest_result_of_each_device(tmp_path, result):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{pages.beginning('make figures')}\nstale\n{pages.END}\nafter\n")
    older = result | {"date": "2001-01-01T00:00:00+00:00"}
    for name, content in ("a", result), ("b", older), ("c", on_a_made_up_gpu(result)):
        results.save(content, tmp_path / f"{name}.json")
    figures.write(tmp_path, page)
    text = page.read_text(encoding="utf-8")
    assert text.index("before") < text.index("Made Up") < text.index("NumPy reference") < text.index("after")
    assert not any(gone in text for gone in ("stale", "2001-01-01", "No GPU has been measured"))
    assert Image.open(tmp_path / figures.plot_name(result)).info["Description"] == figures.digest(result)
    page.write_text("no markers")
    with pytest.raises(ValueError, match="must have the line"):
        figures.write(tmp_path, page)


def test_the_docs_are_in_step_with_the_results():
    shown = figures.newest_of_each_device(figures.RESULTS)
    assert figures.PAGE.read_text(encoding="utf-8") == figures.updated_text(figures.PAGE, shown), "run `make figures`"
    for result in filter(figures.panels, shown):
        with Image.open(figures.PAGE.parent / figures.plot_name(result)) as image:
            assert image.info["Description"] == figures.digest(result), "run `make figures`"


def test_messages_lose_paths_and_the_host_name(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rack7")
    text = f"{ROOT}/bench/tune.py:3 and ../../home/ann/lib/torch.py on rack7: 1/2 of tests/golden/nms"
    assert anonymous(text) == "bench/tune.py:3 and .../torch.py on <host>: 1/2 of tests/golden/nms"


@pytest.mark.parametrize("separator", ["\\", "\\\\", "/"])  # the second as `repr` shows it
def test_messages_lose_the_paths_of_windows(separator):
    path = separator.join(["C:", "Users", "Ann Lee", "lib", "torch.py"])
    assert anonymous(f"{path}:3 isn't {path}") == ".../torch.py:3 isn't .../torch.py"
