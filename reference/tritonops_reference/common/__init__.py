"""Types, and arithmetic whose bits are the same on every machine."""
