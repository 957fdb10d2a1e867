"""Faults that are live in the pinned releases of other projects. When a release mends one, its row has to go.

Each table is a module here. A test elsewhere that needs a real fault takes it from one of them, and a test that needs
only some fault uses the target `planted` of `tests/plugin`.
"""
