"""Pure functions on arrays: how two differ, and how far they may."""
