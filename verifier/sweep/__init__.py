"""Asks which ops a converter gets wrong, with models of our own."""
