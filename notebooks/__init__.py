"""The notebooks, and the command that refreshes their outputs."""
