"""Planted faults that CPU tensors hide. The device stays registered, so these must run before any backward pass."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

from tools import ptxsim
from tools.ptxsim import device

SIM = device.NAME


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    monkeypatch.setenv("PTXSIM_DEVICE", "1")
    ptxsim.install()
    yield
    device.poison(None)


@triton.jit
def add_into(tensors, n, B: tl.constexpr) -> None:
    i = tl.arange(0, B)
    tl.store(tensors[1] + i, tl.load(tensors[1] + i, i < n) + tl.load(tensors[0] + i, i < n), i < n)


MIXED = {
    "a tensor without device=": lambda x: x + torch.arange(4),
    "numpy": lambda x: x.numpy(),
    "a host mask": lambda x: x.masked_fill(torch.arange(4) > 1, 0),
    "a host index to gather": lambda x: x.gather(0, torch.tensor([1])),
    "a device index into a host tensor": lambda x: torch.arange(4)[x.long()],
    "host values": lambda x: x.index_put_((x.long(),), torch.ones(4)),
    "a host scalar in a list": lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    "a host scalar that is written": lambda x: torch.tensor(1.0).add_(x[0]),
    "a host scalar where devices are compared": lambda x: x.index_select(0, torch.tensor(1)),
    "a host result": lambda x: torch.cumsum(x, 0, out=torch.empty(4)),
    "host weights": lambda x: functional.conv1d(x.view(1, 1, 4), torch.ones(1, 1, 2)),
    "a host generator": lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    "a host gradient": lambda x: (x.requires_grad_() * 2).backward(torch.ones(4)),
}
ALLOWED = {
    "a host scalar": lambda x: torch.tensor(2.0) * x,
    "host indices": lambda x: x[torch.tensor([2, 0])],
    "a host mask as an index": lambda x: x[torch.arange(4) > 1],
    "a host scalar as the value": lambda x: x.index_put_((torch.tensor([1]),), torch.tensor(7.0)),
    "a copy": lambda x: x.copy_(torch.ones(4)),
    "a write through a view": lambda x: (x.view(2, 2).T[0].fill_(9), x)[1],
    "growing": lambda x: x.resize_(1000)[:4],
}


@pytest.mark.parametrize("fault", MIXED)
def test_mixed_devices_are_refused(fault) -> None:
    MIXED[fault](torch.arange(4.0))
    x = torch.arange(4.0, device=SIM)
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MIXED[fault](x)
    assert x.device.type == SIM
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("call", ALLOWED)
def test_what_cuda_allows_works(call) -> None:
    result = ALLOWED[call](torch.arange(4.0, device=SIM))
    assert result.device.type == SIM
    assert torch.equal(result.cpu(), ALLOWED[call](torch.arange(4.0)))


def test_a_failed_operator_leaves_its_arguments_on_the_device() -> None:
    x = torch.arange(4.0, device=SIM)
    with pytest.raises((IndexError, RuntimeError)):
        x[torch.tensor([9])]
    assert x.device.type == x.untyped_storage().device.type == SIM


def test_a_kernel_refuses_a_host_tensor() -> None:
    x, out = torch.arange(4.0, device=SIM), torch.ones(4, device=SIM)
    add_into[(1,)]((x, out), 4, 128, num_warps=1)
    assert out.tolist() == [1, 2, 3, 4]
    with pytest.raises(ptxsim.KernelFault, match=r"tensors\[0\] is a host tensor"):
        add_into[(1,)]((x.cpu(), out), 4, 128, num_warps=1)


def test_backward_has_its_own_thread_and_the_cpus_numbers() -> None:
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    x, threads = torch.randn(2, 2, 5, 5, requires_grad=True), []
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    moved = x.to(SIM)
    moved.register_hook(lambda _: threads.append(threading.get_ident()))
    torch.testing.assert_close(torch.autograd.grad(model.to(SIM)(moved).square().sum(), x)[0], expected)
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_autocast_follows_cudas_lists() -> None:
    x = torch.rand(2, 2, device=SIM)
    with torch.autocast(SIM, torch.float16):
        assert ((x @ x).dtype, x.half().exp().dtype, x.half().sum().dtype) == (torch.float16, *[torch.float32] * 2)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(x, x)


@pytest.mark.parametrize("where", ["cpu", SIM])
@pytest.mark.parametrize("byte", [0xFF, 0x5A])
def test_fresh_memory_is_poisoned(where, byte, monkeypatch) -> None:
    monkeypatch.setenv("PTXSIM_POISON", hex(byte))
    ptxsim.install()
    x = torch.zeros(5, dtype=torch.uint8, device=where)
    fresh = [x.new_empty(2**22), torch.empty_like(x), x.new_empty_strided((5,), (1,)), x.clone().resize_(99)[5:]]
    assert all((tensor == byte).all() for tensor in fresh)
    assert not x.any()
    assert not (torch._C._len_torch_dispatch_stack())
    assert not (torch.are_deterministic_algorithms_enabled())


def test_a_sum_into_unwritten_memory_shows() -> None:
    def total(byte, allocate):
        device.poison(byte)
        x = torch.ones(4, device=SIM)
        add_into[(1,)]((x, out := allocate(x)), 4, 128, num_warps=1)
        return out.cpu()

    assert all(total(byte, torch.zeros_like).tolist() == [1] * 4 for byte in (0, 0xFF, 0x5A))
    assert total(0, torch.empty_like).tolist() == [1] * 4  # as a fresh page would have it
    assert total(0xFF, torch.empty_like).isnan().all()
    assert (total(0x5A, torch.empty_like) > 1e16).all()
