"""What all patches share. A library's own package lists its parts and holds the code that replaces them."""

from tritonops.patches._engine.guard import is_stock
from tritonops.patches._engine.parts import Part, Refusal, Rule, Seam, within
from tritonops.patches._engine.patch import Patch, patch_library
from tritonops.patches._engine.second_order import twice_differentiable

__all__ = ["Part", "Patch", "Refusal", "Rule", "Seam", "is_stock", "patch_library", "twice_differentiable", "within"]
