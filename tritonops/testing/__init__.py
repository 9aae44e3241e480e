"""The case table, and the ways to set kernel beside reference. Internal: these names may change between releases."""
