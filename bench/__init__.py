"""Benchmarks of tritonops beside its peers, and the GPU report. See docs/development/benchmarks.md."""
