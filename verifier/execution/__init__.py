"""Runs a graph, or pieces of it, in child processes."""
