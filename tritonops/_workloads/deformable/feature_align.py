"""R3Det's feature refinement."""

from typing import Any

from tritonops._cases.deformable.feature_align import refinement
from tritonops._workloads.workload import alone


def _refinement() -> tuple[Any, ...]:
    arguments = refinement((1, 256, 64, 64), 1)
    return arguments["features"], arguments["best_rbboxes"]


WORKLOADS = (alone("rotated_feature_align", "R3Det", "256 x 64 x 64", _refinement, (0,)),)
