"""`benchmark` and `python -m tritonops bench`: two doors to one engine, and the format of their results."""
