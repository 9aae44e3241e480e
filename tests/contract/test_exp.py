"""The exponential and logarithm behind decisions are accurate, and have the same bits on both routes."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonops.kernels.common import arithmetic
from tritonops_reference.common.exp import exp, exp_in_own_type
from tritonops_reference.common.log import log

EDGES = [
    0,
    -0.0,
    1e-300,
    88.7,
    88.8,
    -103.9,
    -104,
    709.78,
    709.79,
    -708.5,
    -745.1,
    -745.2,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
INPUTS = np.concatenate([EDGES, np.random.default_rng(0).standard_cauchy(4096 - len(EDGES)) * 3])


@triton.jit
def exponentiate(values, COUNT: tl.constexpr):
    tl.store(values + tl.arange(0, COUNT), arithmetic.exp(tl.load(values + tl.arange(0, COUNT))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_within_two_ulps_and_alike_on_both_routes(kernel, dtype):
    inputs = INPUTS.astype(dtype)
    with np.errstate(over="ignore"):
        exact = np.exp(inputs.astype(np.float64)).astype(dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(exp(inputs), exact, rtol=2 * limits.eps, atol=limits.smallest_subnormal)
    values = torch.tensor(inputs, device=kernel.device)
    exponentiate[(1,)](values, len(values), num_warps=16, enable_fp_fusion=False)
    np.testing.assert_array_equal(values.cpu().numpy(), exp(inputs))


@triton.jit
def exponentiate_narrowly(values, COUNT: tl.constexpr):
    tl.store(values + tl.arange(0, COUNT), arithmetic.exp_in_own_type(tl.load(values + tl.arange(0, COUNT))))


def test_float32_alone_is_within_two_ulps_and_alike_on_both_routes(kernel):
    inputs = -np.abs(np.concatenate([INPUTS, np.linspace(0, 111, len(INPUTS))])).astype(np.float32)
    result, limits = exp_in_own_type(inputs), np.finfo(np.float32)
    assert result.dtype == np.float32
    assert np.nanmax(result) == 1
    np.testing.assert_allclose(
        result, np.exp(inputs, dtype=np.float64), rtol=limits.eps, atol=limits.smallest_subnormal
    )
    values = torch.tensor(inputs, device=kernel.device)
    exponentiate_narrowly[(1,)](values, len(values), num_warps=16, enable_fp_fusion=False)
    np.testing.assert_array_equal(values.cpu().numpy(), result)


@triton.jit
def take_logarithm(values, COUNT: tl.constexpr):
    tl.store(values + tl.arange(0, COUNT), arithmetic.log(tl.load(values + tl.arange(0, COUNT))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_is_within_three_ulps_and_alike_on_both_routes(kernel, dtype):
    inputs = np.concatenate([[1, np.nan], np.geomspace(1e-37, 1e38, 2046), np.linspace(0.5, 2, 2048)]).astype(dtype)
    np.testing.assert_allclose(log(inputs), np.log(inputs, dtype=np.float64), rtol=3 * np.finfo(dtype).eps)
    values = torch.tensor(inputs, device=kernel.device)
    take_logarithm[(1,)](values, len(values), num_warps=16, enable_fp_fusion=False)
    np.testing.assert_array_equal(values.cpu().numpy(), log(inputs), strict=True)
