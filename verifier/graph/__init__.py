"""Graphs, pieces of them and their weights."""
