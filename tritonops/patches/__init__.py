"""What reaches into other libraries: one engine, `run`, and a folder for each library with its `_parts.py`."""
