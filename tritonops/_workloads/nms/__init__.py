"""Non-maximum suppression, and the proposal and detection layers built on it."""
