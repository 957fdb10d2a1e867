"""Inputs, comparison, blame and the report. Knows nothing of HTTP or SQL."""
