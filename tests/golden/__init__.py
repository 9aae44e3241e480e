"""Outputs recorded from other libraries, on the CPU and in float32: `<op>/<case>.npz`, without pickles.

`in_<argument>` and `out_<output>` are arrays under the peer's names. `meta` is JSON that names the peer and its
version, and holds the other arguments as `kwargs`. A case with a `recipe` has seeded inputs in place of stored ones.
"""

import hashlib
import json
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch


class Case:
    def __init__(self, path):
        self.path, self.name = path, path.stem

    @cached_property
    def _arrays(self):
        with np.load(self.path) as file:
            return dict(file)

    @cached_property
    def meta(self):
        return json.loads(str(self._arrays["meta"]))

    @property
    def kwargs(self):
        return dict(self.meta["kwargs"])

    @property
    def inputs(self):
        recipe = self.meta.get("recipe")
        if recipe is None:
            return self._tensors("in_")
        rng = np.random.RandomState(recipe["seed"])
        arrays = {name: rng.rand(*shape).astype(recipe["dtype"]) for name, shape in recipe["rand"]}
        assert hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest() == recipe["sha256"]
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @property
    def outputs(self):
        return self._tensors("out_")

    def _tensors(self, prefix):
        return {key.removeprefix(prefix): torch.tensor(a) for key, a in self._arrays.items() if key.startswith(prefix)}


def cases(op, slow=lambda case: False):
    """Runs a test once for each file of `op`, as its argument `case`. Those that are `slow` get that mark."""
    found = [Case(path) for path in sorted((Path(__file__).parent / op).glob("*.npz"))]
    assert found, f"no golden files for {op}"
    rows = [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * slow(case)) for case in found]
    return pytest.mark.parametrize("case", rows)
