"""`verify`, `compare`, `check` and `replay`: the ways to set a kernel beside the reference. Imported on first use."""
