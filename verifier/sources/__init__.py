"""Model formats, and the graphs that are derived from them."""
