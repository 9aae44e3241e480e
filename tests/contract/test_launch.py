"""The launch layer never serves a wrong binary, and compiles few.

ptxsim refuses a binary that was specialised for other arguments; on a GPU the results would be wrong.
"""

import concurrent.futures
import contextlib
import itertools
import pkgutil
import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tests.support import compiler
from tests.support.routes import compiled_only, recorded_launches
from tritonops.kernels.common import launch, shortcuts
from tritonops.kernels.common.views import Vector

pytestmark = pytest.mark.every_triton


@launch.kernel(aligned=["source.data", "count"], unit=["source.stride"])
def _affine_kernel(source, addend, out, count, shift, factor: tl.float64, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source.data + index * source.stride, index < count).to(tl.float64)
    value = value * tl.full((), factor, tl.float64) + shift.to(tl.float64)
    if addend is not None:
        value += tl.load(addend.data + index * addend.stride, index < count).to(tl.float64)
    tl.store(out + index, value, index < count)


def affine(device, dtype=torch.float32, count=16, offset=0, stride=1, added=False, shift=3, block=512, threads=0):
    """Launches the kernel, and returns its result and the right one."""
    source = (torch.arange(offset + count * stride) % 100).to(device, dtype)[offset::stride]
    out = torch.zeros(offset + count, dtype=torch.float64, device=device)[offset:]
    addend = Vector(source, stride) if added else None
    grid = (triton.cdiv(count, block),)
    _affine_kernel.launch(grid, Vector(source, stride), addend, out, count, shift, 0.25, block, threads=threads)
    return out.tolist(), (source.double() * (0.25 + added) + shift).tolist()


# The first is the most specialised. Each of the others lacks one thing that its binary relies on.
VARIANTS = [
    {},
    *({"dtype": dtype} for dtype in (torch.float16, torch.int32)),
    *({"count": count} for count in (1, 17, 1024)),
    {"offset": 1},
    *({"stride": stride} for stride in (2, 16)),
    {"added": True},
    {"added": True, "offset": 1, "stride": 3},
    *({"shift": shift} for shift in (0, 1, 16, -(2**31), 2**31, -(2**40))),
    {"block": 8},
    {"threads": 64},
]


def test_alternating_arguments(kernel):
    for variant in [*VARIANTS, *reversed(VARIANTS)]:
        for options in variant, {}:
            result, expected = affine(kernel.device, **options)
            assert result == expected, options


@compiled_only
def test_threads_that_alternate_arguments(kernel):
    launcher, one_at_a_time = triton.runtime.driver.active.launcher_cls, threading.Lock()
    enqueue = launcher.__call__

    def in_turn(*args):  # as a stream takes them; everything before that runs at once
        with one_at_a_time:
            enqueue(*args)

    _affine_kernel._binaries.clear()
    with mock.patch.object(launcher, "__call__", in_turn), concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result, expected in pool.map(lambda options: affine(kernel.device, **options), VARIANTS * 8):
            assert result == expected


@compiled_only
def test_a_repeated_launch_skips_tritons_dispatch(kernel):
    affine(kernel.device)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("took the slow path")):
        result, expected = affine(kernel.device, shift=5)
    assert result == expected


@pytest.fixture
def unused_layer(monkeypatch):
    """As in a new process, with this file's kernel alone."""
    monkeypatch.setattr(_affine_kernel, "_binaries", {})
    monkeypatch.setattr(launch, "_describers", {})
    monkeypatch.setattr(launch, "KERNELS", {_affine_kernel.name: _affine_kernel})


@compiled_only
@pytest.mark.skipif(Version(triton.__version__) >= Version("3.10"), reason="a later Triton may make us slower")
def test_the_supported_tritons_launch_directly(kernel, unused_layer):
    assert launch.launch_path() is None
    affine(kernel.device)
    assert launch.launch_path() == "direct"
    with mock.patch.object(CompiledKernel, "__getitem__", side_effect=AssertionError("took the public path")):
        result, expected = affine(kernel.device, shift=5)
    assert result == expected


def with_another_launcher(monkeypatch):
    """Its `run` takes the grid as one argument."""
    run = CompiledKernel.run.fget

    def public(binary, grid):
        def start(*args):
            stream = driver.active.get_current_stream(driver.active.get_current_device())
            binary.run(grid, stream, *args)

        _ = binary.run
        return start

    def changed(binary):
        loaded = run(binary)
        return lambda grid, stream, *args: loaded(
            *grid, stream, binary.function, binary.packed_metadata, None, None, None, *args
        )

    monkeypatch.setattr(CompiledKernel, "run", property(changed))
    monkeypatch.setattr(CompiledKernel, "__getitem__", public)


def without_the_specialiser(monkeypatch):
    monkeypatch.delattr("triton._C.libtriton.native_specialize_impl")


def with_a_specialiser_of_types_alone(monkeypatch):
    real = pkgutil.resolve_name("triton._C.libtriton:native_specialize_impl")
    monkeypatch.setattr("triton._C.libtriton.native_specialize_impl", lambda *args: (real(*args)[0], None))


@compiled_only
@pytest.mark.parametrize("change", [with_another_launcher, without_the_specialiser, with_a_specialiser_of_types_alone])
def test_a_changed_triton_gets_cached_binaries_through_its_public_call(kernel, unused_layer, monkeypatch, change):
    change(monkeypatch)
    for compiler_is in (
        contextlib.nullcontext(),
        mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError),
    ):
        with compiler_is:
            for options in VARIANTS:
                result, expected = affine(kernel.device, **options)
                assert result == expected, options
    assert launch.launch_path() == "public"


def test_a_key_made_in_python_sees_a_storage_past_two_gibibytes():
    near, far = torch.empty(4), torch.empty(2**29)[:4]  # never touched, so it takes no memory
    assert shortcuts.described_in_python(((near,),)) != shortcuts.described_in_python(((far,),))


def test_a_key_made_in_python_sees_the_constants_in_a_tuple():
    constants = tl.constexpr(2), tl.constexpr(3), tl.float16, tl.float32, "sum", "mean"
    assert len({shortcuts.described_in_python(((constant,),)) for constant in constants}) == len(constants)


@compiled_only
def test_profilers_see_launches(kernel):
    affine(kernel.device)
    with (
        mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None]),
        mock.patch.object(triton.compiler.CompiledKernel, "launch_metadata", return_value=None) as asked,
    ):
        affine(kernel.device)
    asked.assert_called_once()


def test_only_what_is_named_is_specialised():
    with recorded_launches(run=False) as launches:
        for count, stride, shift in itertools.product((1, 2, 17, 16, 32), (1, 2, 16), (0, 1, 2, 16)):
            affine("cpu", count=count, stride=stride, shift=shift, added=True)
    assert compiler.compile_for("sm_90", compiler.described(launches)) == {_affine_kernel.name: 2 * 2}


def test_an_observer_can_hold_a_launch_back(kernel):
    with recorded_launches() as outer, recorded_launches(run=False) as inner:
        result, _ = affine(kernel.device, count=2)
    assert result == [0, 0]
    assert [(seen.kernel, seen.grid) for seen in outer + inner] == [(_affine_kernel, (1,))] * 2


def test_declarations_are_checked():
    def constexpr_first(BLOCK: tl.constexpr, out): ...

    def plain(out): ...

    with pytest.raises(TypeError, match=r"constexpr parameters of .*constexpr_first must come last"):
        launch.kernel()(constexpr_first)
    with pytest.raises(TypeError, match=r"has no parameters \['result'\]"):
        launch.kernel(aligned=["result.data"])(plain)
