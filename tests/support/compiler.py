"""Compiles recorded launches for a GPU that isn't there.

It runs as a program of its own, because Triton can't compile in a process that interprets:
`python -m tests.support.compiler TARGET < pickled launches` prints each kernel's number of binaries, as JSON.
"""

import collections
import json
import os
import pickle
import pkgutil
import subprocess
import sys
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from tests.support.fresh_process import ROOT, environment

KIB = 1024
# The target and the shared memory that one program may have on it.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64 * KIB),
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * KIB),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * KIB),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * KIB),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * KIB),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 64 * KIB),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * KIB),
    "gfx1030": (GPUTarget("hip", "gfx1030", 32), 64 * KIB),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 * KIB),
}
MAX_THREADS = 1024


class Function(NamedTuple):
    name: str


class Described(NamedTuple):
    """A launch, in a form that can be pickled. Launches that need the same binary are equal."""

    kernel: str
    stand_ins: tuple
    threads: int


def described(launches):
    def by_name(value):
        return Function(f"{value.fn.__module__}:{value.fn.__name__}") if isinstance(value, KernelInterface) else value

    distinct = (Described(k.name, tuple(map(by_name, k.stand_ins(args))), threads) for k, _, args, threads in launches)
    return list(dict.fromkeys(distinct))


def compile_for(target, descriptions):
    """Compiles `described` launches, and returns the number of distinct binaries for each kernel."""
    variables = environment(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "reference"), *sys.path]))
    variables["DISABLE_MMA_V3"] = "1"  # as ptxsim sets it, so that both use one cache. Our `tl.dot` is IEEE.
    command = [sys.executable, "-m", "tests.support.compiler", target]
    done = subprocess.run(command, input=pickle.dumps(descriptions), capture_output=True, env=variables, cwd=ROOT)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


class AbsentDevice:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    from tests.support import compiler  # the pickle names this module, not __main__

    target, shared_limit = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(AbsentDevice(target))
    binaries = collections.defaultdict(set)
    for name, stand_ins, threads in pickle.load(sys.stdin.buffer):
        args = [pkgutil.resolve_name(arg.name) if isinstance(arg, compiler.Function) else arg for arg in stand_ins]
        binary = pkgutil.resolve_name(name).compile(args, threads)
        assert binary.asm["cubin" if target.backend == "cuda" else "hsaco"], name
        assert binary.metadata.shared <= shared_limit, f"{name} needs {binary.metadata.shared} B of shared memory"
        assert binary.metadata.num_warps * target.warp_size <= MAX_THREADS, f"{name} has too many threads"
        binaries[name].add(binary.hash)
    print(json.dumps({name: len(hashes) for name, hashes in binaries.items()}))


if __name__ == "__main__":
    main()
