"""The case table and the comparators that read it. Internal: these names may change between releases."""
