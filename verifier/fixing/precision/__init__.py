"""Searches for the least work in high precision that keeps the metrics of a model."""
