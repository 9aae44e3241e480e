"""The case table: one entry per public function, one module per family. Every generic test reads it."""

from tritonops.testing.cases import boxes, nms, overlap, ps_roi, roi_align, roi_pool
from tritonops.testing.table import Entry

TABLE: tuple[Entry, ...] = (
    *nms.ENTRIES,
    *boxes.ENTRIES,
    *overlap.ENTRIES,
    *roi_align.ENTRIES,
    *roi_pool.ENTRIES,
    *ps_roi.ENTRIES,
)
