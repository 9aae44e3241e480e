"""The case table as pytest parameters."""

import pytest
import torch

from tritonops._cases import FAMILIES, TABLE
from tritonops._cases.evaluation import evaluate

# For each family, its first function that has a kernel.
FAMILY_SAMPLE = [next(entry for entry in family if entry.has_kernel).name for family in FAMILIES.values()]


def entries(where=lambda entry: True):
    return pytest.mark.parametrize("entry", [pytest.param(e, id=e.name) for e in TABLE if where(e)])


def entry_named(name):
    return next(entry for entry in TABLE if entry.name == name)


def on_every_triton(entry, wanted):
    return [pytest.mark.every_triton] * (wanted and entry.name in FAMILY_SAMPLE)


def samples(where=lambda entry, sample: True, marks=lambda entry, sample: []):
    rows = [
        pytest.param(e, s, id=f"{e.name}-{s.name}", marks=[pytest.mark.compiled_only] * s.large + marks(e, s))
        for e in TABLE
        for s in e.samples
        if where(e, s)
    ]
    return pytest.mark.parametrize(("entry", "sample"), rows)


def run(route, entry, arguments, launches=True, **options):
    return route(evaluate, entry, arguments, launches=launches and entry.has_kernel, **options)


class Calling(torch.nn.Module):
    """A function of tensors as the module that exporters want."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)
