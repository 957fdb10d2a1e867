"""Running totals over reports, and what they say about ops."""
