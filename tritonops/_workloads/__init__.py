"""The benchmarks' workloads, in the tree of families. `python -m tritonops bench` and bench/ read them."""

import importlib
import pkgutil

from tritonops._workloads.workload import Workload

_MODULES = (importlib.import_module(module.name) for module in pkgutil.walk_packages(__path__, f"{__name__}."))
_PASSES = (one for module in _MODULES for workload in getattr(module, "WORKLOADS", ()) for one in workload.passes())
# A backward pass is an item of its own. Whole steps and then sweeps go last, so that a time limit cuts them first.
PASSES: tuple[Workload, ...] = tuple(sorted(_PASSES, key=lambda one: (one.sweep is not None, one.is_step)))
