"""`verify`, the file of a saved mismatch, and `python -m tritonops replay`."""
