"""The entry points of research code's compiled modules, with their argument orders, units and outputs.

They are adapters, which `patch_extensions()` serves under those modules' names. A file's `__all__` lists its entry
points. Sizes that only tune a CUDA launch or repeat a tensor's shape aren't read.
"""
