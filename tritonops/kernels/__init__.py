"""Triton kernels and their launchers, one module per family. Imported on first use, since Triton may be absent."""
