"""Reproducers: folders that show one finding without opblame."""
