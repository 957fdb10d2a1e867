"""Child processes: both ends of one, and what travels between them."""
