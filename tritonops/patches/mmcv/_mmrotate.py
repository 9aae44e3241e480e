"""MMRotate's evaluation spawns workers. Unpatched they die importing it, and their pool waits for good."""

from multiprocessing.context import SpawnContext
from multiprocessing.pool import Pool

from tritonops.patches.mmcv import patch_mmcv


class _Patching(SpawnContext):
    def Pool(self, processes: int | None = None) -> Pool:  # type: ignore[override]
        return super().Pool(processes, initializer=patch_mmcv)


def get_context(method: str | None = None) -> SpawnContext:
    return _Patching()


def spawns(method: str | None = None) -> bool:
    return method == "spawn"
