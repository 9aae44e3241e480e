"""Upright and rotated boxes, and their overlaps."""
