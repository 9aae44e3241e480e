"""Assigning predictions to targets."""
