"""The case table: one entry per public function, one module per family. Every generic test reads it."""

from tritonops.testing.cases import boxes, combined_nms, marching_cubes, nms, overlap, proposal, rpn, soft_nms, yolo
from tritonops.testing.table import Entry

FAMILIES = (nms, soft_nms, combined_nms, proposal, rpn, yolo, boxes, overlap, marching_cubes)
TABLE: tuple[Entry, ...] = tuple(entry for family in FAMILIES for entry in family.ENTRIES)
