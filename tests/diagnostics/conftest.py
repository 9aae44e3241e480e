import pytest
import torch

from tritonops.diagnostics.compare import runs


@pytest.fixture(autouse=True)
def _torchvision_off_the_simulated_device(monkeypatch):
    """It runs in a process of its own, which doesn't have that device."""
    real = runs.on_torchvision

    def on_torchvision(op, arguments, device):
        return real(op, arguments, torch.device("cpu") if device.type == "sim" else device)

    monkeypatch.setattr(runs, "on_torchvision", on_torchvision)
