"""The sine and cosine behind decisions are accurate, and have the same bits on both routes."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonops.kernels.common import arithmetic
from tritonops_reference.common.sin_cos import sin_cos

ANGLES = np.concatenate([np.arange(-16, 16) * np.pi / 4, np.random.default_rng(0).standard_cauchy(992) * 10])
ODD = [1e10, -1e17, 3e38, 1e308, 1e-300, np.inf, -np.inf, np.nan]


@triton.jit
def store_sin_cos(angles, out, COUNT: tl.constexpr, DEGREES: tl.constexpr):
    sin, cos = arithmetic.sin_cos(tl.load(angles + tl.arange(0, COUNT)), DEGREES)
    tl.store(out + tl.arange(0, COUNT), sin)
    tl.store(out + COUNT + tl.arange(0, COUNT), cos)


def test_accuracy():
    np.testing.assert_allclose(sin_cos(ANGLES), (np.sin(ANGLES), np.cos(ANGLES)), rtol=0, atol=3e-16)
    radians = np.radians(np.fmod(ANGLES, 360))
    np.testing.assert_allclose(sin_cos(ANGLES, degrees=True), (np.sin(radians), np.cos(radians)), rtol=0, atol=1e-15)


def test_quarter_turns_in_degrees_are_exact():
    np.testing.assert_array_equal(sin_cos(np.array([-90, 0, 180, 450]), degrees=True), [[-1, 0, 0, 1], [0, 1, -1, 0]])


@pytest.mark.parametrize("degrees", [False, True])
def test_every_finite_angle_is_a_rotation_and_alike_on_both_routes(kernel, degrees):
    angles = np.concatenate([ANGLES[len(ODD) :], ODD])
    expected = sin_cos(angles, degrees)
    np.testing.assert_allclose(np.hypot(*expected), np.where(np.isfinite(angles), 1, np.nan), rtol=1e-15)
    out = torch.empty(2, len(angles), dtype=torch.float64, device=kernel.device)
    store_sin_cos[(1,)](torch.tensor(angles, device=kernel.device), out, len(angles), degrees, enable_fp_fusion=False)
    np.testing.assert_array_equal(out.cpu().numpy(), expected)
