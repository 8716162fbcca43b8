"""Benchmarks of speed, memory and attack strength. See docs/benchmarks.md."""
