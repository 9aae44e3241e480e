"""`verify`, `compare`, `benchmark`, `check` and `replay`: the ways to judge a kernel. Imported on first use."""
