"""MMDetection3D calls MMCV's extension itself for its voxels."""

from torch import Tensor

from tritonops.ops.scatter import scatter_points


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    return scatter_points(feats, coors, reduce_type)[: 3 if return_map else 2]
