"""Measurements against peers. docs/benchmarks.md has the figures."""
