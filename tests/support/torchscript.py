"""`torch.jit.script` and `trace`. torch 2.16 dropped these names, but its older ONNX exporter still runs their code."""

import pkgutil

import pytest


def _from_torch(name):
    def call(*args, **kwargs):
        try:
            function = pkgutil.resolve_name(f"torch.jit._{name}:{name}")
        except (ImportError, AttributeError):
            pytest.skip(f"this torch can't {name}")
        return function(*args, **kwargs)

    return call


script, trace = _from_torch("script"), _from_torch("trace")
