"""Tuning: its defaults, its overrides, and the sweep that finds them."""

import itertools
from unittest import mock

import pytest
import torch

import tritonops
from bench import tune
from tests.support.fresh_process import run_python
from tests.support.routes import RUNNER, compiled_only, recorded_launches, reference
from tests.support.table import run
from tritonops._cases import TABLE
from tritonops._cases.inputs import chain
from tritonops.diagnostics.agreement import assert_same
from tritonops.diagnostics.determinism import deterministic_algorithms
from tritonops.kernels.common.tuning import SETTINGS, Tuning, overridden, tuning

STEMS = {entry.name.split(".")[-1]: [entry.name] for entry in TABLE[::-1]} | {
    "nms": ["nms", "nms_padded"],
    "soft_nms": ["soft_nms", "compat.mmcv.batched_nms"],
}
SHOW = "from tritonops.kernels.common.tuning import tuning; print(tuning().nms_columns)"


@pytest.mark.parametrize(("lanes", "processors"), [(32, 20), (32, 132), (32, 170), (64, 104), (64, 304)])
def test_defaults_are_among_the_allowed_values(lanes, processors):
    defaults = Tuning.of_device(lanes, processors)
    assert [name for name, values in SETTINGS.items() if getattr(defaults, name) not in values] == []


def test_a_small_gpu_sorts_sooner():
    assert Tuning.of_device(32, 20).nms_counted_pairs < Tuning.of_device(32, 132).nms_counted_pairs


def test_overrides_nest_and_end(kernel):
    usual = tuning()
    with overridden(nms_columns=128), overridden(nms_window_tiles=4):
        assert (tuning().nms_columns, tuning().nms_window_tiles) == (128, 4)
    assert (tuning().nms_columns, tuning().nms_window_tiles) == (usual.nms_columns, usual.nms_window_tiles)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"nms_columns": 128}', "128"),
        ('{"nms_columns": 100}', "TRITONOPS_TUNING: nms_columns must be one of (128, 256, 512), got 100"),
        ('{"columns": 128}', "TRITONOPS_TUNING has no setting 'columns'"),
        ("nms_columns=128", "TRITONOPS_TUNING must be a JSON object"),
    ],
)
@pytest.mark.slow
def test_the_environment_overrides(text, expected):
    done = run_python("-c", SHOW, TRITONOPS_TUNING=text, TRITON_INTERPRET="1")
    assert expected in (done.stdout or done.stderr)


def test_the_sweep_prefers_a_quicker_value_but_never_a_wrong_one(kernel):
    def latency(call):
        with recorded_launches() as launches:
            call()
        return 1 / len(launches)  # as if more launches were quicker

    def wrong_at_64(boxes, scores):
        return tritonops.nms(boxes, scores, 0.5) + (tuning().nms_one_launch_boxes == 64)

    sweep = tune.Sweep(latency)
    settings = {"nms_one_launch_boxes": (0, 64, 128, 256)}
    with kernel.active(), mock.patch.object(tune, "SETTINGS", settings):
        sweep.try_on(lambda: wrong_at_64(*(tensor.to(kernel.device) for tensor in chain(70))))
    assert sweep.mean_ratios() == {("nms_one_launch_boxes", 0): pytest.approx(1 / 3)}
    assert (sweep.best(), sweep.wrong) == ({"nms_one_launch_boxes": 0}, {("nms_one_launch_boxes", 64)})


def test_the_sweep_takes_its_workloads_from_the_benchmarks(capsys):
    sweep = tune.Sweep(None)
    sweep.try_on = lambda call: sweep.ratios["nms_columns", 128].append(len(call()[0]) / 32)
    assert tune.run(sweep, torch.device("cpu"), ["nms_padded"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "nms_columns = 128: 0.50 times the latency on 1 workloads, at worst 0.50",
        """export TRITONOPS_TUNING='{"nms_columns": 128}'""",
    ]


@pytest.mark.skipif(RUNNER == "gpu", reason="there is a GPU")
def test_the_sweep_never_times_a_cpu(capsys):
    assert tune.main([]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@compiled_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SETTINGS)
def test_every_value_gives_the_same_results(kernel, name):
    """On the samples of the operators that the setting is named after."""
    stem = max((stem for stem in STEMS if name.startswith(stem)), key=len)
    for entry in (entry for entry in TABLE if entry.name in STEMS[stem]):
        for sample in entry.samples:
            expected = run(reference, entry, sample.make())
            for value, mode in itertools.product(SETTINGS[name], entry.deterministic_modes):
                with overridden(**{name: value}), deterministic_algorithms(mode):
                    assert_same(run(kernel, entry, sample.make(), sample.launches), expected)
