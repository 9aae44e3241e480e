"""VoteNet's balls of neighbours."""

from tritonops._cases.points.clouds import room
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _balls() -> Race:
    points = room(2, 20000)
    return Race(mmcv.ball_query, None, (0.0, 0.2, 64, points, points[:, :2048]))


WORKLOADS = (Workload("ball_query", "VoteNet", "2 x 2,048 centres in 20,000 points", _balls, peer=None),)
