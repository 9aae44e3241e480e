"""The `large_memory` mark, on a stand-in for the GPU."""

import sys
import weakref
from unittest import mock

import pytest
import torch
from filelock import FileLock, Timeout

from tests.support import routes
from tests.support.large_memory import alone_on


def card(total_memory):
    return mock.Mock(**{"get_device_properties.return_value.total_memory": total_memory})


def is_locked(path):
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def test_small_card_is_skipped(tmp_path):
    with pytest.raises(pytest.skip.Exception, match=r"15 GB .* has 8\.0"), alone_on(card(8e9), tmp_path / "lock"):
        pass


def test_a_failed_tests_memory_is_freed_before_the_next_may_start(tmp_path, monkeypatch):
    gpu, path, tensors, seen = card(16e9), tmp_path / "lock", [], []
    gpu.empty_cache = lambda: seen.append((is_locked(path), tensors[0]()))

    def failing():
        tensor = torch.ones(1)
        tensors.append(weakref.ref(tensor))
        raise ValueError("failed")

    with alone_on(gpu, path):
        with pytest.raises(ValueError, match="failed") as failure:
            failing()
        monkeypatch.setattr(sys, "last_traceback", failure.tb, raising=False)
    assert seen == [(True, None)]
    assert not is_locked(path)


class TestOnAGpu:
    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def gpu():
        with mock.patch.object(routes, "RUNNER", "gpu"), mock.patch("torch.get_device_module", return_value=card(16e9)):
            yield

    @pytest.mark.kernel
    @pytest.mark.large_memory
    def test_marked_test_holds_the_lock_that_workers_share(self, tmp_path_factory):
        assert is_locked(tmp_path_factory.getbasetemp().parent / "gpu.lock")
