"""Sweeps, their cases and the support matrix."""
