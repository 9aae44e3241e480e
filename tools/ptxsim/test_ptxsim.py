"""The simulator against torch."""

import functools

import pytest
import torch
import torchvision
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tools import ptxsim
from tools.ptxsim import host, peers

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


@pytest.fixture(autouse=True, params=[80, 90])
def simulator(request) -> None:
    ptxsim.install(request.param)
    torch.manual_seed(0)


@triton.jit
def real_math(x_ptr, y_ptr, out, n, B: tl.constexpr) -> None:
    i = tl.program_id(0) * B + tl.arange(0, B)
    x, y = tl.load(x_ptr + i, i < n), tl.load(y_ptr + i, i < n, other=1)
    tl.store(out + i, tl.where(x > y, x * y + x, tl.minimum(x, -y) - tl.abs(y)), i < n)
    if x.dtype != tl.float64:
        x, y = x.to(tl.float32), y.to(tl.float32)
    tl.store(out + n + i, tl.exp(x) + tl.log(y) + tl.sin(x) * tl.cos(y) + tl.sqrt(y), i < n)
    tl.store(out + 2 * n + i, x / y + tl.floor(x) + tl.ceil(y) + (x * 3).to(tl.int32), i < n)
    tl.store(out + 3 * n + i, libdevice.atan2(x, y) + libdevice.log1p(y) + tl.erf(x) + tl.sigmoid(x), i < n)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [1, 333, 2048])
def test_real_math(dtype, n) -> None:
    x, y = torch.randn(n).to(dtype), (torch.rand(n) + 0.5).to(dtype)
    out = torch.empty(4, n, dtype=dtype)
    real_math[(triton.cdiv(n, 1024),)](x, y, out, n, 1024)
    x, y = x.double(), y.double()
    expected = [
        torch.where(x > y, x * y + x, x.minimum(-y) - y.abs()),
        x.exp() + y.log() + x.sin() * y.cos() + y.sqrt(),
        x / y + x.floor() + y.ceil() + (x * 3).int(),
        x.atan2(y) + y.log1p() + x.erf() + x.sigmoid(),
    ]
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(out.double(), torch.stack(expected), rtol=tolerance, atol=tolerance)


@triton.jit
def integer_math(x_ptr, y_ptr, out, B: tl.constexpr) -> None:
    i = tl.arange(0, B)
    x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)
    tl.store(out + i, x // y + x % y + x // 7)
    tl.store(out + B + i, (x >> (y & 7)) ^ (x << (y & 3)) | ~y & x)
    tl.store(out + 2 * B + i, tl.maximum(x, y) * y + tl.abs(x))
    tl.store(out + 3 * B + i, tl.cumsum(x, 0) + tl.sum(y) + tl.max(x) + tl.argmin(x, 0))
    tl.store(out + 4 * B + i, tl.sort(x, descending=True))
    tl.store(out + 5 * B + i, tl.gather(x, y.to(tl.int32) % B, 0))
    tl.store(out + 6 * B + i, tl.histogram(y.to(tl.int32), B))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(("n", "warps"), [(128, 1), (128, 8), (1024, 4)])
def test_integer_math(dtype, n, warps) -> None:
    x, y = torch.randint(-127, 128, (n,)), torch.randint(1, 100, (n,))
    out = torch.empty(7, n, dtype=dtype)
    integer_math[(1,)](x.to(dtype), y.to(dtype), out, n, num_warps=warps)
    expected = [
        x.div(y, rounding_mode="trunc") + x.fmod(y) + x.div(7, rounding_mode="trunc"),
        (x >> (y & 7)) ^ (x << (y & 3)) | ~y & x,
        x.maximum(y) * y + x.abs(),
        x.cumsum(0) + y.sum() + x.max() + x.argmin(),
        x.sort(descending=True).values,
        x[y % n],
        y.bincount(minlength=n),
    ]
    torch.testing.assert_close(out, torch.stack(expected).to(dtype))


@triton.jit
def matmul(a, b, c, K, B: tl.constexpr, PRECISION: tl.constexpr) -> None:
    r = tl.arange(0, B)
    total = tl.zeros((B, B), c.dtype.element_ty)
    for k in range(0, K, B):
        x = tl.load(a + r[:, None] * K + k + r[None, :], k + r[None, :] < K, other=0)
        y = tl.load(b + (k + r[:, None]) * B + r[None, :], k + r[:, None] < K, other=0)
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(c + r[None, :] * B + r[:, None], tl.trans(tl.trans(total)))


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [(d, "ieee", 1e-4) for d in FLOATS] + [(torch.float32, "tf32", 0.1), (torch.float32, "tf32x3", 1e-4)],
)
@pytest.mark.parametrize("size", [16, 64])
def test_matmul(dtype, precision, tolerance, size) -> None:
    a, b = torch.randn(size, 208).to(dtype), torch.randn(208, size).to(dtype)
    c = torch.empty(size, size, dtype=torch.promote_types(dtype, torch.float32))
    matmul[(1,)](a, b, c, 208, size, precision, num_stages=2)
    torch.testing.assert_close(c.double().T, a.double() @ b.double(), rtol=0, atol=tolerance)


def test_integer_matmul() -> None:
    a, b = torch.randint(-128, 128, (2, 64, 64), dtype=torch.int8)
    c = torch.empty(64, 64, dtype=torch.int32)
    matmul[(1,)](a, b, c, 64, 64, "ieee")
    assert torch.equal(c.T, a.int() @ b.int())


@triton.jit
def special_values(x_ptr, out, whole) -> None:
    i = tl.arange(0, 8)
    x = tl.load(x_ptr + i)
    tl.store(out + i, tl.clamp(x, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(out + 8 + i, tl.maximum(x, tl.load(x_ptr + (i ^ 1))))
    tl.store(out + 16 + i, tl.minimum(x, tl.load(x_ptr + (i ^ 1))))
    tl.store(whole + i, x.to(tl.int32))
    tl.store(whole + 8 + i, x.to(tl.int64))


def test_special_values() -> None:
    x = torch.tensor([torch.nan, -0.5, 0.0, -0.0, -7, 7, -torch.inf, 0.5])
    out, whole = torch.empty(3, 8), torch.empty(2, 8, dtype=torch.int64)
    special_values[(1,)](x, out, whole)
    torch.testing.assert_close(out[0], x.clamp(-1, 1), equal_nan=True)
    assert out[1:, 2:4].signbit().tolist() == [[False, False], [True, True]]
    assert whole[:, 0].tolist() == [0, -(2**63)]


@triton.jit
def turn(x, out) -> None:
    i = tl.arange(0, 256)
    tl.store(out + i, tl.sin(tl.load(x + i)))
    tl.store(out + 256 + i, tl.cos(tl.load(x + i)))


def test_huge_angles() -> None:
    x = torch.randn(256).double() * torch.logspace(0, 300, 256, dtype=torch.float64)
    out = x.new_empty(2, 256)
    turn[(1,)](x, out)
    torch.testing.assert_close(out, torch.stack([x.sin(), x.cos()]), rtol=1e-15, atol=0)


@triton.jit
def mark(x, at) -> None:
    tl.store(x + at, 7)


def test_offsets_past_32_bits() -> None:
    x = torch.empty(2**32 + 1, dtype=torch.uint8)
    mark[(1,)](x, 2**32)
    assert x[-1] == 7


def test_profile_prices_fills_and_syncs_but_not_views() -> None:
    x = torch.empty(100, dtype=torch.int32)
    with ptxsim.profile() as counted:
        x.ravel().zero_().broadcast_to(2, 100)
        x.bincount()
    assert counted.torch_ops == {"zero_": 1, "bincount": 1}
    assert counted.torch_bytes == 400 + 8
    assert counted.syncs == 1


@triton.jit
def scatter(pointers, B: tl.constexpr) -> None:
    values, sums, ticket, order = pointers
    i = tl.arange(0, B)
    tl.atomic_add(sums + i, tl.load(values + tl.program_id(0) * B + i), sem="relaxed")
    tl.store(order + tl.atomic_add(ticket, 1), tl.program_id(0))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
def test_atomics_and_tuple_arguments(dtype) -> None:
    values, sums = torch.randint(0, 9, (5, 1024)).to(dtype), torch.zeros(1024, dtype=dtype)
    ticket, order = torch.zeros(1, dtype=torch.int32), torch.empty(5, dtype=torch.int32)
    scatter[(5,)]((values, sums, ticket, order), 1024)
    torch.testing.assert_close(sums, values.sum(0))
    assert sorted(order.tolist()) == list(range(5))


@triton.jit
def faulty(x, y, CASE: tl.constexpr) -> None:
    i = tl.arange(0, 128)
    if CASE == "past the end":
        tl.store(y + i, tl.load(x + i + 1))
    elif CASE == "two programs":
        tl.store(y + i, tl.program_id(0) + 1.0)
    elif CASE == "endless":
        while tl.load(y, volatile=True) == 0:
            pass
    else:
        tl.store(y + i, tl.load(x + i))
        if CASE == "barrier":
            tl.debug_barrier()
        if CASE == "reduction":
            x += tl.sum((tl.load(x + i) > 1).to(tl.int32))
        tl.store(x + i, tl.load(y + 127 - i))


@pytest.mark.parametrize(
    ("case", "programs", "message"),
    [
        ("past the end", 1, r"out of bounds: element 128 of 128 .* in x\n.*test_ptxsim.py:\d+"),
        ("two programs", 2, "race: .* another program"),
        ("no barrier", 1, "race: .* another warp"),
        ("reduction", 1, "race: .* another warp"),
        ("endless", 1, "endless loop"),
    ],
)
def test_faults(case, programs, message, monkeypatch) -> None:
    monkeypatch.setattr(ptxsim.kernel, "BRANCHES_PER_BLOCK", 1000)
    with pytest.raises(ptxsim.KernelFault, match=message):
        faulty[(programs,)](torch.rand(128), torch.zeros(128), case)


def test_a_barrier_orders_warps() -> None:
    x = torch.rand(128)
    expected = x.flip(0)
    faulty[(1,)](x, torch.zeros(128), "barrier")
    assert torch.equal(x, expected)


@triton.jit
def divide(x, y, fast, exact) -> None:
    i = tl.arange(0, 1024)
    tl.store(fast + i, tl.load(x + i) / tl.load(y + i))
    tl.store(exact + i, tl.div_rn(tl.load(x + i), tl.load(y + i)))


def test_only_div_rn_rounds_as_the_cpu_does() -> None:
    x, y, fast, exact = torch.rand(4, 1024) + 1
    with ptxsim.profile() as counted:
        divide[(1,)](x, y, fast, exact)
        x.sum().item()
    assert torch.equal(exact, x / y)
    assert not torch.equal(fast, x / y)
    assert counted.launches[0].dram_sectors * 32 == 4 * 4096
    assert counted.syncs == 1


def test_torchvision_nms_agrees_with_its_cpu_version() -> None:
    corners = torch.rand(700, 2) * 200
    boxes, scores = torch.cat([corners, corners + 5 + torch.rand(700, 2) * 60], 1), torch.rand(700)
    assert torch.equal(peers.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_torchvision_pooling_agrees_with_its_cpu_version(name) -> None:
    x = torch.randn(2, 18, 20, 24, requires_grad=True)
    corners = torch.rand(30, 2) * 30
    rois = torch.cat([torch.randint(2, (30, 1)), corners, corners + 2 + torch.rand(30, 2) * 8], 1)
    ours, theirs = (getattr(m, name)(x, rois, 3, 0.47) for m in (peers, torchvision.ops))
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, theirs)))


def test_torchvision_deform_conv2d_agrees_with_its_cpu_version() -> None:
    shapes = (2, 4, 7, 9), (3, 4, 3, 2), (2, 24, 4, 11), (2, 12, 4, 11), (3,)
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    options = 2, 1, 1, 2, 1, 2, 1, 2, True
    ours, theirs = (m.deform_conv2d(*tensors, *options) for m in (peers, torch.ops.torchvision))
    grad = torch.randn_like(ours)
    results = ((y, *torch.autograd.grad(y, tensors, grad)) for y in (ours, theirs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_torchvision_rotated_iou_agrees_with_its_cpu_version() -> None:
    a, b = (torch.rand(n, 5) * torch.tensor([40, 40, 30, 30, 360]) + 1 for n in (70, 45))
    expected = torchvision.ops.box_iou(a, b, fmt="cxcywhr")
    torch.testing.assert_close(peers.box_iou_rotated(a, b), expected, rtol=0, atol=1e-4)


@triton.jit
def copy_some(x_ptr, out, n, step, B: tl.constexpr) -> None:
    i = tl.arange(0, B)
    tl.store(out + i, tl.load(x_ptr + i * step, i < n), i < n)


@pytest.mark.parametrize("stale", ["alignment", "dtype", "multiple", "one", "constexpr", "wide"])
def test_a_stale_specialisation_faults(stale) -> None:
    x, out = torch.arange(200.0), torch.zeros(64)
    binary = copy_some[(1,)](x, out, 32, 1, 64)[(1, 1, 1)]
    binary(x[4:], out, 48, 1, 64)
    assert torch.equal(out[:48], x[4:52])
    wrong = {
        "alignment": (x[1:], out, 32, 1, 64),
        "dtype": (x.int(), out, 32, 1, 64),
        "multiple": (x, out, 33, 1, 64),
        "one": (x, out, 32, 2, 64),
        "constexpr": (x, out, 32, 1, 32),
        "wide": (x, out, 2**32, 1, 64),
    }
    with pytest.raises(ptxsim.KernelFault, match="was compiled for"):
        binary(*wrong[stale])


@triton.jit
def count_comparisons(x_ptr, out, B: tl.constexpr) -> None:
    x = tl.load(x_ptr + tl.arange(0, B))
    tl.store(
        out + tl.arange(0, B),
        (x > 1).to(tl.int32) + (x > 2) + (x > 3) + (x > 4) + (x > 5) + (x > 6) + (x > 7) + (x > 8),
    )


def test_sum_of_comparisons() -> None:
    x, out = 10 * torch.rand(1024), torch.zeros(1024, dtype=torch.int32)
    count_comparisons[(1,)](x, out, 1024)
    assert torch.equal(out, (x[:, None] > torch.arange(1, 9)).sum(1).int())


def test_generic_accesses_to_local_memory() -> None:
    ptx = """.entry k(.param .u64 p) { .local .align 4 .b8 depot[8];
        mov.b64 %SPL, depot; cvta.local.u64 %SP, %SPL; ld.param.u64 %rd1, [p]; mov.b32 %r1, 7;
        st.b32 [%SP+4], %r1; add.u64 %rd2, %SP, 4; ld.b32 %r2, [%rd2]; st.b32 [%rd1], %r2; ret; }"""
    out = torch.zeros(1, dtype=torch.int32)
    ptxsim.kernel.Kernel(ptx, "k", "k", 16).launch((1,), 1, [("p", out)])
    assert out.item() == 7


def test_host_time_sees_python_and_not_the_simulator() -> None:
    x, out = torch.arange(200.0), torch.zeros(64)

    def call(steps) -> None:
        sum(range(steps))
        copy_some[(1,)](x, out, 32, 1, 64)

    lean, slow = (host.timeline(functools.partial(call, steps))[1] for steps in (0, 20000))
    assert host.LAUNCH_HOST_US < lean.host_us < 60 < slow.host_us - lean.host_us
    assert lean.latency_us >= lean.issued_us[0] + lean.work.model_us


def test_host_time_leaves_out_bulk_work_however_it_is_spelt():
    x, out, flags = torch.rand(2**22), torch.zeros(64), torch.zeros(2, 2**22, dtype=torch.bool)

    def call():
        flags[0] = x > 0.5
        copy_some[(1,)](x, out, 32, 1, 64)

    assert host.timeline(call)[1].host_us < 100


@pytest.mark.parametrize(("pair", "high", "low"), [((-5, -3), 0, 0), ((-5, 3), 3, 0), ((9, 3), 9, 3)])
def test_min_and_max_with_relu(pair, high, low) -> None:
    ptx = """.entry k(.param .u64 p) { ld.param.u64 %rd1, [p]; ld.global.b32 %r1, [%rd1]; ld.global.b32 %r2, [%rd1+4];
        max.relu.s32 %r3, %r1, %r2; min.relu.s32 %r4, %r1, %r2;
        st.global.b32 [%rd1], %r3; st.global.b32 [%rd1+4], %r4; ret; }"""
    values = torch.tensor(pair, dtype=torch.int32)
    ptxsim.kernel.Kernel(ptx, "k", "k", 16).launch((1,), 1, [("p", values)])
    assert values.tolist() == [high, low]


def test_cache_lines_are_counted_from_a_buffers_start() -> None:
    memory, out, counts = torch.zeros(200), torch.zeros(64), set()
    for start in range(0, 32, 4):
        with ptxsim.profile() as profile:
            copy_some[(1,)](memory[start:], out, 64, 1, 64)
        counts.add(profile.launches[0].l1_cycles)
    assert len(counts) == 1
