"""Where MMDetection3D calls MMCV's extension itself, or relies on what that doesn't check."""

from torch import Tensor

from tritonops.compat import mmcv as ours
from tritonops.ops.scatter import scatter_points
from tritonops.patches.mmcv._habits import points_as_read


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    return scatter_points(feats, coors, reduce_type)[: 3 if return_map else 2]


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """DGCNN passes features in place of positions, and its checkpoints have learned MMCV's reading."""
    if not transposed:
        xyz, center_xyz = points_as_read(xyz), None if center_xyz is None else points_as_read(center_xyz)
    return ours.knn(k, xyz, center_xyz, transposed)


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """SA-SSD passes each point's cloud as a first column."""
    return ours.three_nn(points_as_read(target), points_as_read(source))
