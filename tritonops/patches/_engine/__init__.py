"""What all patches share. A library's own package lists its parts and holds the code that replaces them."""

from tritonops.patches._engine.aside import is_stock
from tritonops.patches._engine.parts import Library, Part
from tritonops.patches._engine.patch import Patch, patch_library
from tritonops.patches._engine.second_order import twice_differentiable

__all__ = ["Library", "Part", "Patch", "is_stock", "patch_library", "twice_differentiable"]
