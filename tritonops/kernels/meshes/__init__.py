"""Meshes from volumes."""
